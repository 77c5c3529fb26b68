"""Which web pages may call the API."""

from collections.abc import Mapping

from starlette.responses import Response

from tokenspool_shared.errors import Refusal
from tokenspool_shared.loopback import is_loopback
from tokenspool_shared.settings.access import AccessSettings

Headers = Mapping[bytes, bytes]

_EXPOSED = b"Location, Retry-After, X-Job-Id, Content-Disposition"


def _host_name(host: str) -> str:
    name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
    return name.lower().removesuffix(".")


class Origins:
    def __init__(self, settings: AccessSettings) -> None:
        self._origins = frozenset(origin.encode() for origin in settings.allowed_origins)
        self._hosts = frozenset(map(_host_name, settings.allowed_hosts))
        self._last_local_host = b""

    def cors_headers(self, headers: Headers) -> list[tuple[bytes, bytes]]:
        """What a reply to a listed origin needs. Refuses a page of any other origin than the API's own."""
        origin = headers.get(b"origin")
        if origin is None:
            return []
        if origin.lower() in self._origins or b"*" in self._origins:
            allowed = (b"access-control-allow-origin", origin)
            return [allowed, (b"access-control-expose-headers", _EXPOSED), (b"vary", b"Origin")]
        # Behind a proxy that rewrites Host, only the browser knows that the page is the API's own.
        if origin.partition(b"://")[2] == headers.get(b"host") or headers.get(b"sec-fetch-site") == b"same-origin":
            return []
        message = f"Pages of {origin[:200].decode('latin-1')!r} may not call this API. List it in allowed_origins."
        raise Refusal("origin_not_allowed", message, status=403)

    def is_local(self, host: bytes) -> bool:
        """A page can point its own name at loopback, and is then of the API's origin. Its Host gives it away."""
        if host == self._last_local_host:
            return True
        name = _host_name(host.decode("latin-1"))
        local = is_loopback(name) or name.endswith(".localhost") or name in self._hosts
        if local:
            self._last_local_host = host
        return local


def foreign_host(host: bytes) -> Refusal:
    message = (
        f"This API has no keys, so it does not answer to the name {host[:200].decode('latin-1')!r}. "
        "Make a key, or list the name in allowed_hosts."
    )
    return Refusal("host_not_allowed", message, status=403)


def preflight(headers: Headers) -> Response:
    allowed = {
        "Access-Control-Allow-Methods": "GET, POST, PUT, PATCH, DELETE",
        "Access-Control-Allow-Headers": headers.get(b"access-control-request-headers", b"").decode("latin-1"),
        "Access-Control-Max-Age": "600",
    }
    return Response(status_code=204, headers=allowed)
