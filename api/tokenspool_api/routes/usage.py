"""What owners have used, and their limits."""

import logging

from fastapi import APIRouter, Request
from pydantic import Field

from tokenspool_api.access.owners import OwnerView, check_owner, owner_view
from tokenspool_api.callers import ADMIN, ANONYMOUS, caller_of
from tokenspool_api.openapi import documented_body
from tokenspool_api.operations.bodies import AdminBody, read_body
from tokenspool_api.services import Services, services_of
from tokenspool_shared.errors import Refusal
from tokenspool_shared.requests import Priority
from tokenspool_shared.store.fleet.access import Limits

logger = logging.getLogger(__name__)

router = APIRouter()

_EXAMPLES = {"limits": {"requests_per_minute": 600, "max_queued": 1000, "max_priority": "normal"}}


class LimitsBody(AdminBody):
    requests_per_minute: int | None = Field(None, ge=1, le=10**9)
    max_queued: int | None = Field(None, ge=0, le=10**9)
    max_priority: Priority | None = None


async def _known_owners(services: Services) -> list[str]:
    declared = (key.owner for key in services.policy.keyring.declared.values())
    return sorted({ADMIN.owner, ANONYMOUS.owner, *declared, *await services.access.owners.all()})


@router.get("/v1/usage", tags=["Operations"])
async def get_usage(request: Request) -> OwnerView:
    """The limits and the token usage of this key's owner."""
    return await owner_view(services_of(request), caller_of(request).owner)


@router.get("/admin/owners", tags=["Admin"])
async def list_owners(request: Request) -> dict[str, list[OwnerView]]:
    """Every owner's limits and token usage. An owner stays when its keys are revoked."""
    services = services_of(request)
    return {"data": [await owner_view(services, owner) for owner in await _known_owners(services)]}


@router.patch("/admin/owners/{owner}", tags=["Admin"], openapi_extra=documented_body(LimitsBody, examples=_EXAMPLES))
async def change_limits(request: Request, owner: str) -> OwnerView:
    """`null` returns a limit to the API's setting."""
    services = services_of(request)
    change = (await read_body(request, LimitsBody)).model_dump(exclude_unset=True)
    if check_owner(owner) not in await _known_owners(services):
        raise Refusal("owner_not_found", f"There is no owner {owner!r}. Make a key for it first.", status=404)
    await services.access.owners.update(owner, lambda limits: (limits or Limits()).model_copy(update=change))
    logger.info("Limits changed", extra={"owner": owner, "limits": change})
    await services.policy.keyring.settle()
    return await owner_view(services, owner)
