"""Making, listing and revoking keys. Once a route here has answered, its change holds in every API process."""

import logging
import secrets
import time
from typing import Literal

from fastapi import APIRouter, Request
from pydantic import Field

from tokenspool_api.access.keyring import digest_of, key_id
from tokenspool_api.access.owners import check_owner
from tokenspool_api.openapi import documented_body
from tokenspool_api.operations.bodies import AdminBody, read_body
from tokenspool_api.services import services_of
from tokenspool_shared.errors import Refusal
from tokenspool_shared.frozen import Frozen
from tokenspool_shared.store.fleet.access import Limits, StoredKey

logger = logging.getLogger(__name__)

router = APIRouter(tags=["Admin"])


class KeyBody(AdminBody):
    owner: str | None = Field(None, description="Whose jobs the key sees. By default, an owner of its own.")
    note: str | None = Field(None, max_length=200, description="What the key is for.")


class KeyView(Frozen):
    """`source` is `settings` for a key from `TOKENSPOOL_API_KEYS`."""

    id: str
    owner: str
    note: str
    created_at: float | None
    source: Literal["stored", "settings"] = "stored"


class NewKey(KeyView):
    key: str


@router.post("/admin/keys", status_code=201, openapi_extra=documented_body(KeyBody, examples={"team": {"owner": "a"}}))
async def create_key(request: Request) -> NewKey:
    """The key is shown only here. From the first one on, every request needs a key."""
    services, body = services_of(request), await read_body(request, KeyBody)
    key = f"tsk_{secrets.token_hex(24)}"
    digest = digest_of(key.encode())
    owner = key_id(digest) if body.owner is None else check_owner(body.owner)
    stored = StoredKey(digest=digest, owner=owner, note=body.note or "", created_at=time.time())
    await services.access.owners.update(owner, lambda limits: limits or Limits())
    await services.access.set_lock(closed=True)
    await services.access.keys.put(key_id(digest), stored)
    logger.info("Key made", extra={"key_id": key_id(digest), "owner": owner})
    await services.policy.keyring.settle()
    return NewKey(id=key_id(digest), key=key, **stored.model_dump())


@router.get("/admin/keys")
async def list_keys(request: Request) -> dict[str, list[KeyView]]:
    services = services_of(request)
    declared, stored = services.policy.keyring.declared, await services.access.keys.all()
    views = [KeyView(id=id_, **key.model_dump()) for id_, key in stored.items()]
    views += [KeyView(id=id_, source="settings", **key.model_dump()) for id_, key in declared.items()]
    return {"data": sorted(views, key=lambda view: view.created_at or 0)}


@router.delete("/admin/keys/{id}")
async def revoke_key(request: Request, id: str) -> KeyView:
    """Its owner's jobs stay, for the owner's other keys. The API stays closed even if no key is left."""
    services = services_of(request)
    if id in services.policy.keyring.declared:
        message = "This key comes from TOKENSPOOL_API_KEYS. Remove it there, and restart the API."
        raise Refusal("key_in_settings", message, status=409)
    stored = await services.access.keys.get(id)
    if stored is None:
        # What was given is not repeated, as it may be a key.
        raise Refusal("key_not_found", "No key has this id. Ids begin with key_, and are listed.", status=404)
    await services.access.set_lock(closed=True)
    await services.access.keys.put(id, None)
    logger.info("Key revoked", extra={"key_id": id, "owner": stored.owner})
    await services.policy.keyring.settle()
    return KeyView(id=id, **stored.model_dump())


@router.post("/admin/reopen")
async def reopen(request: Request) -> dict[str, bool]:
    """Let requests without a key in again, once every key is revoked."""
    services = services_of(request)
    if services.policy.keyring.always_closed:
        message = "This API has TOKENSPOOL_API_KEYS, or listens beyond loopback without --no-auth, so it needs keys."
        raise Refusal("keys_required", message, status=409)
    if stored := await services.access.keys.all():
        raise Refusal("keys_required", f"Revoke every key first. Left: {', '.join(stored)}.", status=409)
    await services.access.set_lock(closed=False)
    logger.warning("The API is open to requests without a key")
    await services.policy.keyring.settle()
    return {"open": True}
