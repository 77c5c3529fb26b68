"""Text Generation Inference's routes."""

from typing import Any

from fastapi import APIRouter, Request, Response

from tokenspool_api.dialects.tgi import TgiBody
from tokenspool_api.dialects.tgi_reply import TgiStream, render
from tokenspool_api.errors import TgiErrorReply
from tokenspool_api.openapi import documented_body
from tokenspool_api.synchronous import answer, answer_streamed, read_body

router = APIRouter(
    tags=["Text Generation Inference"], responses={"default": {"model": TgiErrorReply, "description": "An error."}}
)

_EXAMPLES: dict[str, Any] = {"prompt": {"inputs": "Once upon a time", "parameters": {"max_new_tokens": 50}}}


@router.post("/generate", openapi_extra=documented_body(TgiBody, examples=_EXAMPLES))
async def generate(request: Request) -> Response:
    return await answer(request, await read_body(request, TgiBody, stream=False))


@router.post("/generate_stream", openapi_extra=documented_body(TgiBody, examples=_EXAMPLES, streams=True))
async def generate_stream(request: Request) -> Response:
    return await answer_streamed(request, await read_body(request, TgiBody, stream=True), lambda _: TgiStream())


@router.post("/", openapi_extra=documented_body(TgiBody, examples=_EXAMPLES, streams=True))
async def generate_either_way(request: Request) -> Response:
    """As `/generate_stream` if `stream` is true, or else as `/generate` with the reply in a list."""
    body = await read_body(request, TgiBody)
    if body.stream:
        return await answer_streamed(request, body, lambda _: TgiStream())
    return await answer(request, body, lambda record: [render(record)])
