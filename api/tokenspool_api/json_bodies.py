"""Reading a request's JSON within the limits, and answering with JSON."""

from collections.abc import Mapping
from typing import Any, TypeVar

import orjson
from pydantic import BaseModel, ValidationError
from starlette.requests import Request
from starlette.responses import Response

from tokenspool_api.errors import invalid
from tokenspool_shared.errors import Refusal
from tokenspool_shared.settings.limits import LimitSettings

M = TypeVar("M", bound=BaseModel)


async def read_bytes(request: Request, limit: int) -> bytes:
    declared = request.headers.get("content-length", "")
    body = bytearray()
    if not (declared.isdecimal() and int(declared) > limit):
        async for chunk in request.stream():
            body += chunk
            if len(body) > limit:
                break
        else:
            return bytes(body)
    raise Refusal("body_too_large", f"The request body is larger than the limit of {limit} bytes.", status=413)


def parse_json(raw: bytes, max_depth: int) -> dict[str, Any]:
    try:
        value = orjson.loads(raw.removeprefix(b"\xef\xbb\xbf"))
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


def validate(model: type[M], value: Mapping[str, Any]) -> M:
    try:
        return model.model_validate(value)
    except ValidationError as error:
        raise invalid(error.errors(include_url=False, include_input=False)) from None


def json_response(content: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    body = content.model_dump_json() if isinstance(content, BaseModel) else orjson.dumps(content)
    return Response(body, status, headers, "application/json")
