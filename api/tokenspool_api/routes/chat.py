"""OpenAI's chat completions route."""

from functools import partial

from fastapi import APIRouter, Request, Response

from tokenspool_api.dialects.chat import ChatBody
from tokenspool_api.dialects.chat_reply import ChatStream
from tokenspool_api.openapi import documented_body
from tokenspool_api.synchronous import answer, answer_streamed, read_body

router = APIRouter(tags=["OpenAI"])

_EXAMPLES = {"chat": {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 50}}


@router.post("/v1/chat/completions", openapi_extra=documented_body(ChatBody, examples=_EXAMPLES, streams=True))
async def create_chat_completion(request: Request) -> Response:
    """Answer a conversation, with tools or structured output if asked."""
    body = await read_body(request, ChatBody)
    return await (answer_streamed(request, body, partial(ChatStream, body)) if body.stream else answer(request, body))
