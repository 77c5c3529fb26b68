"""Who is asking."""

from dataclasses import dataclass

from starlette.requests import HTTPConnection

from tokenspool_shared.requests import Priority


@dataclass(frozen=True, slots=True)
class Caller:
    """What a caller makes belongs to `owner`. The admin sees what every owner made."""

    owner: str
    admin: bool = False
    max_priority: Priority = "high"
    max_queued: int | None = None
    requests_per_minute: int | None = None

    @property
    def scope(self) -> str | None:
        return None if self.admin else self.owner


ANONYMOUS = Caller("default")
ADMIN = Caller("admin", admin=True)
# The caller of a route that needs no key. No owner can have this name, so it owns nothing.
NOBODY = Caller("(nobody)", max_queued=0)


def caller_of(request: HTTPConnection) -> Caller:
    caller: Caller = request.scope.get("tokenspool.caller", NOBODY)
    return caller
