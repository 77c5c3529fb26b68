"""The bodies of `/admin` requests. A misspelt field is refused, since ignoring it would look like success."""

import difflib
from collections.abc import Collection, Iterable
from typing import Annotated, TypeVar

from pydantic import BaseModel, ConfigDict, StringConstraints
from starlette.requests import Request

from tokenspool_api.json_bodies import parse_json, read_bytes, validate
from tokenspool_api.services import services_of
from tokenspool_shared.errors import Refusal

ModelName = Annotated[str, StringConstraints(min_length=1, max_length=500, pattern=r"^[^\s\p{Cc}][^\p{Cc}]*$")]


class AdminBody(BaseModel):
    model_config = ConfigDict(strict=True, frozen=True, extra="forbid", allow_inf_nan=False, protected_namespaces=())


B = TypeVar("B", bound=AdminBody)


def check_names(names: Iterable[str], known: Collection[str], prefix: str = "") -> None:
    for name in names:
        if name not in known:
            close = difflib.get_close_matches(name[:80], known, 1)
            mend = f"Did you mean {close[0]}?" if close else f"The fields are: {', '.join(sorted(known))}."
            param = prefix + name[:80]
            raise Refusal("invalid_value", f"{param!r} is no field here. {mend}", param=param)


async def read_object(request: Request) -> dict[str, object]:
    """No body is an empty one."""
    limits = services_of(request).settings
    return parse_json(await read_bytes(request, limits.max_body_bytes) or b"{}", limits.max_json_depth)


async def read_body(request: Request, body_type: type[B]) -> B:
    value = await read_object(request)
    check_names(value, body_type.model_fields)
    return validate(body_type, value)
