"""OpenAI's completions route."""

from functools import partial

from fastapi import APIRouter, Request, Response

from tokenspool_api.dialects.completion_reply import CompletionStream
from tokenspool_api.dialects.completions import CompletionBody
from tokenspool_api.openapi import documented_body
from tokenspool_api.synchronous import answer, answer_streamed, read_body

router = APIRouter(tags=["OpenAI"])

_EXAMPLES = {"prompt": {"prompt": "Once upon a time", "max_tokens": 50}}


@router.post("/v1/completions", openapi_extra=documented_body(CompletionBody, examples=_EXAMPLES, streams=True))
async def create_completion(request: Request) -> Response:
    """Continue one or more prompts, or score them with `echo` and `logprobs`."""
    body = await read_body(request, CompletionBody)
    return await (
        answer_streamed(request, body, partial(CompletionStream, body)) if body.stream else answer(request, body)
    )
