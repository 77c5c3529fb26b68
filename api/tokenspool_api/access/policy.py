"""Who may call which route. A route that is not named here needs a key."""

import re
from contextlib import suppress

from starlette.datastructures import QueryParams
from starlette.types import Scope

from tokenspool_api.access.keyring import Keyring
from tokenspool_api.access.origins import Headers, Origins, foreign_host
from tokenspool_api.callers import ADMIN, NOBODY, Caller
from tokenspool_shared.errors import Refusal
from tokenspool_shared.loopback import is_loopback
from tokenspool_shared.settings.api import ApiSettings
from tokenspool_shared.store.database import StoreUnavailable
from tokenspool_shared.store.fleet.access import AccessStore

_PUBLIC = frozenset({"/health", "/ready", "/", "/docs", "/openapi.json"})
_STREAM = re.compile(r"/v1/jobs/[^/]+/stream")


def is_job_stream(scope: Scope) -> bool:
    return scope["method"] == "GET" and _STREAM.fullmatch(scope["path"]) is not None


def _bearer(headers: Headers) -> bytes:
    scheme, _, key = headers.get(b"authorization", b"").partition(b" ")
    return key.strip() if scheme.lower() == b"bearer" else b""


class Policy:
    def __init__(self, store: AccessStore, settings: ApiSettings) -> None:
        self._store = store
        self._settings = settings
        on_loopback = is_loopback(settings.host)
        # In a container the API listens on every address, though its port may be published on loopback alone.
        self._checks_host = on_loopback or bool(settings.allowed_hosts)
        self.keyring = Keyring(store, settings, exposed=not on_loopback)
        self.origins = Origins(settings)

    async def admit(self, scope: Scope, headers: Headers) -> Caller:
        """The caller, or a `Refusal`."""
        key, host = _bearer(headers), headers.get(b"host", b"")
        if self._checks_host and not self.origins.is_local(host):
            await self._check_foreign_host(host, key)
        if scope["method"] in ("GET", "HEAD") and self._is_public(scope, key):
            return NOBODY
        if scope["path"].startswith("/admin"):
            return await self._admin(key)
        caller = await self.keyring.identify(key)
        if caller is None and key:
            raise Refusal("invalid_api_key", "The API key is unknown or was revoked.", status=401)
        if caller is None:
            raise Refusal("missing_api_key", "Send an API key, as `Authorization: Bearer KEY`.", status=401)
        # An owner who is over the limit can still stop its jobs and read those that run.
        if caller.requests_per_minute and not (scope["path"].endswith("/cancel") or is_job_stream(scope)):
            await self._spend(caller.owner, caller.requests_per_minute)
        return caller

    async def _check_foreign_host(self, host: bytes, key: bytes) -> None:
        with suppress(StoreUnavailable):
            await self.keyring.refresh()
        if not (self.keyring.closed or self.keyring.is_admin_key(key)):
            raise foreign_host(host)

    def _is_public(self, scope: Scope, key: bytes) -> bool:
        path = scope["path"]
        if path in _PUBLIC or path.startswith("/console/"):
            return True
        if path == "/metrics":
            return self._settings.public_metrics or self.keyring.is_metrics_key(key)
        return is_job_stream(scope) and bool(QueryParams(scope["query_string"]).get("token"))

    async def _admin(self, key: bytes) -> Caller:
        if self.keyring.is_admin_key(key):
            return ADMIN
        message = "This route needs the admin key, as `Authorization: Bearer KEY`."
        if not self._settings.admin_key:
            message = "This route needs an admin key, and the API has none. Start it with TOKENSPOOL_ADMIN_KEY."
        caller = await self.keyring.identify(key) if key else None
        known = caller is not None and self.keyring.closed
        raise Refusal("admin_key_required", message, status=403 if known else 401)

    async def _spend(self, owner: str, per_minute: int) -> None:
        if wait := await self._store.spend(owner, per_minute):
            message = f"This key's owner may make {per_minute} requests a minute. Try again in {wait} s."
            raise Refusal("rate_limit_exceeded", message, status=429, retry_after=wait)
