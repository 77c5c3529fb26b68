"""Anthropic's Messages routes."""

from fastapi import APIRouter, Request, Response

from tokenspool_api.dialects.anthropic.body import CountTokensBody, MessageBody
from tokenspool_api.dialects.anthropic.reply import MessageErrorReply, MessageStream, error_json, render
from tokenspool_api.http.errors import ErrorShape
from tokenspool_api.http.openapi import documented_body
from tokenspool_api.jobs.dialect import Dialect
from tokenspool_api.jobs.runner import JobRunner

_EXAMPLES = {"chat": {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 50}}


def _is_messages_route(method: str, path: str) -> bool:
    return path == "/v1/messages" or path.startswith("/v1/messages/")


def _router(runner: JobRunner) -> APIRouter:
    router = APIRouter(
        tags=["Anthropic"], responses={"default": {"model": MessageErrorReply, "description": "An error."}}
    )

    @router.post("/v1/messages", openapi_extra=documented_body(MessageBody, examples=_EXAMPLES, streams=True))
    async def create_message(request: Request) -> Response:
        """Answer a conversation, with tools, thinking or structured output if asked."""
        body = await runner.read_body(request, MessageBody)
        if body.stream:
            return await runner.answer_streamed(request, body, MessageStream)
        return await runner.answer(request, body)

    @router.post("/v1/messages/count_tokens", openapi_extra=documented_body(CountTokensBody, examples=_EXAMPLES))
    async def count_tokens(request: Request) -> dict[str, int]:
        """The length of the prompt that this body would give the model, even if it does not fit. It makes no job."""
        prompt = await runner.tokenize(request, await runner.read_body(request, CountTokensBody))
        return {"input_tokens": len(prompt.token_ids)}

    return router


DIALECT = Dialect(MessageBody.dialect, render, _router, errors=ErrorShape(_is_messages_route, error_json))
