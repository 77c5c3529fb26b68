"""Text Generation Inference's routes."""

from typing import Any

from fastapi import APIRouter, Request, Response

from tokenspool_api.dialects.tgi.body import TgiBody
from tokenspool_api.dialects.tgi.reply import TgiErrorReply, TgiStream, render, tgi_error_json
from tokenspool_api.http.errors import ErrorShape
from tokenspool_api.http.openapi import documented_body
from tokenspool_api.jobs.dialect import Dialect
from tokenspool_api.jobs.runner import JobRunner

_EXAMPLES: dict[str, Any] = {"prompt": {"inputs": "Once upon a time", "parameters": {"max_new_tokens": 50}}}


def _is_tgi_route(method: str, path: str) -> bool:
    return path in ("/generate", "/generate_stream") or (path == "/" and method == "POST")


def _router(runner: JobRunner) -> APIRouter:
    router = APIRouter(
        tags=["Text Generation Inference"], responses={"default": {"model": TgiErrorReply, "description": "An error."}}
    )

    @router.post("/generate", openapi_extra=documented_body(TgiBody, examples=_EXAMPLES))
    async def generate(request: Request) -> Response:
        return await runner.answer(request, await runner.read_body(request, TgiBody, stream=False))

    @router.post("/generate_stream", openapi_extra=documented_body(TgiBody, examples=_EXAMPLES, streams=True))
    async def generate_stream(request: Request) -> Response:
        body = await runner.read_body(request, TgiBody, stream=True)
        return await runner.answer_streamed(request, body, lambda _: TgiStream())

    @router.post("/", openapi_extra=documented_body(TgiBody, examples=_EXAMPLES, streams=True))
    async def generate_either_way(request: Request) -> Response:
        """As `/generate_stream` if `stream` is true, or else as `/generate` with the reply in a list."""
        body = await runner.read_body(request, TgiBody)
        if body.stream:
            return await runner.answer_streamed(request, body, lambda _: TgiStream())
        return await runner.answer(request, body, lambda record: [render(record)])

    return router


DIALECT = Dialect(TgiBody.dialect, render, _router, errors=ErrorShape(_is_tgi_route, tgi_error_json))
