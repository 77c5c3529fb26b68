"""OpenAI's chat completions route."""

from functools import partial

from fastapi import APIRouter, Request, Response

from tokenspool_api.dialects.chat import ChatBody, ChatStream
from tokenspool_api.json_bodies import read_json, validate
from tokenspool_api.openapi import documented_body
from tokenspool_api.services import services_of
from tokenspool_api.synchronous import answer, answer_streamed

router = APIRouter(tags=["OpenAI"])


@router.post(
    "/v1/chat/completions",
    openapi_extra=documented_body(ChatBody, examples={"chat": {"messages": [{"role": "user", "content": "Hello"}]}}),
)
async def create_chat_completion(request: Request) -> Response:
    body = validate(ChatBody, await read_json(request, services_of(request).settings))
    return await (answer_streamed(request, body, partial(ChatStream, body)) if body.stream else answer(request, body))
