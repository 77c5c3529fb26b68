"""JSON bodies: reading one within the limits, checking it against a model, and answering with one."""

import asyncio
import difflib
import re
import zlib
from collections.abc import AsyncIterator, Collection, Iterable, Mapping
from typing import Annotated, Any, ClassVar, TypeVar

import orjson
from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator
from starlette.requests import Request
from starlette.responses import Response

from tokenspool_api.http.errors import invalid
from tokenspool_shared.errors import Refusal
from tokenspool_shared.settings.limits import LimitSettings

M = TypeVar("M", bound=BaseModel)

T = TypeVar("T")
# Checking stops at the first bad item, or a long list would cost one error for each.
Items = Annotated[list[T], Field(fail_fast=True)]
# Known parameters that cannot be honoured, each with the values that ask for nothing.
Unsupported = Mapping[str, tuple[Any, ...]]

_INFLATED_PIECE = 2**18
_GZIP_OR_ZLIB = zlib.MAX_WBITS | 32
# Keeps an escaped backslash and a whole pair. The rest is half of a pair, as an escape or encoded like a character.
_SURROGATE = re.compile(
    rb"(\\\\|\\u[dD][89abAB]\w\w\\u[dD][c-fC-F]\w\w)|\\u[dD][89a-fA-F][0-9a-fA-F]{2}|\xed[\xa0-\xbf][\x80-\xbf]"
)


async def body_pieces(request: Request, limit: int, too_large: Refusal) -> AsyncIterator[bytes]:
    """The body as it arrives, inflated. The limit holds for its size both before and after that."""
    declared = request.headers.get("content-length", "")
    if declared.isdecimal() and int(declared) > limit:
        raise too_large
    pieces = _limited(request.stream(), limit, too_large)
    match request.headers.get("content-encoding", "").lower():
        case "gzip" | "x-gzip" | "deflate":
            pieces = _limited(_inflated(pieces), limit, too_large)
        case "br" | "zstd" | "compress" as encoding:
            message = f"The body's Content-Encoding is {encoding}. Send it with gzip, or uncompressed."
            raise Refusal("unsupported_encoding", message, status=415)
    async for piece in pieces:
        yield piece


async def _limited(pieces: AsyncIterator[bytes], limit: int, too_large: Refusal) -> AsyncIterator[bytes]:
    async for piece in pieces:
        if (limit := limit - len(piece)) < 0:
            raise too_large
        yield piece


async def _inflated(pieces: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    """In bounded pieces, so that a small body cannot fill the memory before the limit is checked."""
    inflater = zlib.decompressobj(_GZIP_OR_ZLIB)
    try:
        async for data in pieces:
            while data:
                # A gzip stream may be several members in a row.
                inflater = zlib.decompressobj(_GZIP_OR_ZLIB) if inflater.eof else inflater
                yield inflater.decompress(data, _INFLATED_PIECE)
                data = inflater.unused_data if inflater.eof else inflater.unconsumed_tail
                await asyncio.sleep(0)
        yield inflater.flush()
    except zlib.error:
        raise Refusal("invalid_encoding", "The body is not compressed as its Content-Encoding says.") from None
    if not inflater.eof:
        raise Refusal("invalid_encoding", "The compressed body ends early, so it may be cut off.")


async def read_bytes(request: Request, limit: int) -> bytes:
    too_large = Refusal("body_too_large", f"The request body is larger than the limit of {limit} bytes.", status=413)
    return b"".join([piece async for piece in body_pieces(request, limit, too_large)])


def _loads(raw: bytes) -> Any:
    """A lone surrogate, which a client leaves when it cuts text inside an emoji, becomes U+FFFD."""
    try:
        return orjson.loads(raw)
    except orjson.JSONDecodeError as error:
        if "surrogate" not in error.msg:
            raise
    return orjson.loads(_SURROGATE.sub(lambda found: found[1] or rb"\ufffd", raw))


def parse_json(raw: bytes, max_depth: int) -> dict[str, Any]:
    try:
        value = _loads(raw.removeprefix(b"\xef\xbb\xbf"))
    except orjson.JSONDecodeError as error:
        if "depth" in error.msg or "recursion" in error.msg:
            raise _too_deep(max_depth) from None
        message = f"The body is not valid JSON: {error.msg}, at line {error.lineno}, column {error.colno}."
        raise Refusal("invalid_json", message) from None
    if not isinstance(value, dict):
        raise Refusal("invalid_json", "The body must be a JSON object.")
    if raw.count(b"[") + raw.count(b"{") > max_depth and _is_deeper(value, max_depth):
        raise _too_deep(max_depth)
    return value


def _too_deep(max_depth: int) -> Refusal:
    return Refusal("json_too_deep", f"The JSON is nested deeper than the limit of {max_depth} levels.")


def _is_deeper(value: Any, max_depth: int) -> bool:
    level = [value]
    for _ in range(max_depth):
        level = [
            child
            for parent in level
            for child in (parent.values() if isinstance(parent, dict) else parent)
            if isinstance(child, dict | list)
        ]
    return bool(level)


async def read_json(request: Request, limits: LimitSettings) -> dict[str, Any]:
    return parse_json(await read_bytes(request, limits.max_body_bytes), limits.max_json_depth)


def validate(model: type[M], value: Mapping[str, Any], context: object = None) -> M:
    try:
        return model.model_validate(value, context=context)
    except ValidationError as error:
        raise invalid(error.errors(include_url=False, include_input=False)) from None


def json_response(content: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    body = content.model_dump_json() if isinstance(content, BaseModel) else orjson.dumps(content)
    return Response(body, status, headers, "application/json")


def unsupported(param: str, advice: str = "Leave it out.") -> Refusal:
    return Refusal("unsupported_parameter", f"`{param}` is not supported as given. {advice}", param=param)


def check_limit(param: str, count: int, limit: int, unit: str) -> None:
    if count > limit:
        raise Refusal("limit_exceeded", f"`{param}` asks for {count} {unit}, and the limit is {limit}.", param=param)


def later_field(default: Any, **options: Any) -> Any:
    """A body's field that the first release lacks.

    An Idempotency-Key is tied to a digest of the dumped body. This field is dumped only when it is used, so a request
    that is repeated across an update keeps its digest.
    """
    return Field(default, exclude_if=lambda value: value == default, **options)


class Body(BaseModel):
    """JSON from a client. Types are strict, but `null` means absent and 100.0 is 100. Unknown fields are ignored."""

    model_config = ConfigDict(strict=True, frozen=True, extra="ignore", protected_namespaces=())

    refused: ClassVar[Unsupported] = {}
    # Where this object sits in a request, for naming what is refused.
    path: ClassVar[str] = ""

    @model_validator(mode="before")
    @classmethod
    def _read(cls, value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        fields, refused = {}, cls.refused
        for name, item in value.items():
            if item is None:
                continue
            if name in refused and item not in refused[name]:
                raise unsupported(cls.path + name)
            fields[name] = int(item) if type(item) is float and item.is_integer() and abs(item) < 2**63 else item
        return cls.normalize(fields)

    @classmethod
    def normalize(cls, fields: dict[str, Any]) -> dict[str, Any]:
        """Move other names and forms to this body's own fields. Nothing has been checked yet."""
        return fields


class AdminBody(BaseModel):
    """The body of an `/admin` request. An unknown field is refused, since ignoring it would look like success."""

    model_config = ConfigDict(strict=True, frozen=True, extra="forbid", allow_inf_nan=False, protected_namespaces=())


def check_names(names: Iterable[str], known: Collection[str], prefix: str = "") -> None:
    for name in names:
        if name not in known:
            close = difflib.get_close_matches(name[:80], known, 1)
            advice = f"Did you mean {close[0]}?" if close else f"The fields are: {', '.join(sorted(known))}."
            param = prefix + name[:80]
            raise Refusal("invalid_value", f"{param!r} is no field here. {advice}", param=param)


async def read_optional_json(request: Request, limits: LimitSettings) -> dict[str, Any]:
    """The JSON body, where no body counts as an empty object."""
    return parse_json(await read_bytes(request, limits.max_body_bytes) or b"{}", limits.max_json_depth)


async def read_admin_body(request: Request, model: type[M], limits: LimitSettings) -> M:
    value = await read_optional_json(request, limits)
    check_names(value, model.model_fields)
    return validate(model, value)
