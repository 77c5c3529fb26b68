"""Every error as one JSON shape."""

from collections.abc import Mapping, Sequence
from typing import Any

import orjson
from fastapi import FastAPI
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from tokenspool_shared.errors import Problem, Refusal
from tokenspool_shared.frozen import Frozen

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_HTTP_CODES = {404: "not_found", 405: "method_not_allowed"}


class ErrorDetail(Frozen):
    message: str
    type: str
    param: str | None
    code: str


class ErrorReply(Frozen):
    error: ErrorDetail


def error_json(problem: Problem) -> bytes:
    kind = _TYPES.get(problem.status, "server_error" if problem.status >= 500 else "invalid_request_error")
    return orjson.dumps(
        {"error": {"message": problem.message, "type": kind, "param": problem.param, "code": problem.code}}
    )


def error_response(request: Request, refusal: Refusal, headers: Mapping[str, str] | None = None) -> Response:
    headers = dict(headers or {})
    if refusal.retry_after:
        headers["Retry-After"] = str(refusal.retry_after)
    if job_id := request.scope.get("tokenspool.job_id"):
        headers["X-Job-Id"] = job_id
    return Response(error_json(refusal.problem), refusal.problem.status, headers, "application/json")


def invalid(errors: Sequence[Any], skip: int = 0) -> Refusal:
    """Name the field of a pydantic error, without echoing its value. Of a union's errors the deepest says most."""
    field = errors[0]["loc"][: skip + 1]
    error = max((each for each in errors if each["loc"][: skip + 1] == field), key=lambda each: len(each["loc"]))
    param = ""
    for part in error["loc"][skip:]:
        if isinstance(part, int):
            param += f"[{part}]"
        elif part.isidentifier() and part.islower() and part not in ("str", "int", "float", "bool"):
            param += f".{part[:80]}" if param else part[:80]
    if error["type"] == "missing":
        return Refusal("missing_parameter", f"{param} is required.", param=param)
    reason = error["msg"].removeprefix("Value error, ").rstrip(".")
    return Refusal("invalid_value", f"{param}: {reason}." if param else f"{reason}.", param=param or None)


async def _handle(request: Request, error: Exception) -> Response:
    match error:
        case Refusal():
            return error_response(request, error)
        case RequestValidationError():
            return error_response(request, invalid(error.errors(), skip=1))
        case HTTPException():
            code = _HTTP_CODES.get(error.status_code, "invalid_request")
            return error_response(request, Refusal(code, error.detail, status=error.status_code), error.headers)
        case ClientDisconnect():
            return Response(status_code=499)
        case _:
            message = "The server failed on this request. Its log has the cause."
            return error_response(request, Refusal("internal_error", message, status=500))


def install_error_handlers(app: FastAPI) -> None:
    for kind in (Refusal, RequestValidationError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _handle)
