"""OpenAI's chat completions."""

from typing import Any, Literal

import orjson
from pydantic import Field

from tokenspool_api.dialects.body import Body
from tokenspool_api.dialects.sampling import SamplingBody
from tokenspool_api.errors import error_json
from tokenspool_api.sse import frame
from tokenspool_shared.errors import Problem
from tokenspool_shared.outputs import Generated
from tokenspool_shared.requests import GenerateRequest, Message
from tokenspool_shared.settings.limits import LimitSettings
from tokenspool_shared.store.records import JobRecord


class ChatMessage(Body):
    role: Literal["system", "user", "assistant"]
    content: str


class ChatBody(SamplingBody):
    dialect = "chat"

    messages: list[ChatMessage] = Field(min_length=1)

    async def to_request(self, limits: LimitSettings) -> GenerateRequest:
        messages = [Message(role=message.role, content=message.content) for message in self.messages]
        return GenerateRequest(messages=messages, **self.generation_fields(limits, self.max_tokens))


def heading(record: JobRecord, kind: str) -> dict[str, Any]:
    return {"id": record.id, "object": kind, "created": int(record.created_at), "model": record.model}


def finish_reason(reason: str | None) -> str | None:
    return "stop" if reason == "stop_string" else reason


def render(record: JobRecord) -> dict[str, Any]:
    assert isinstance(record.output, Generated)
    choices = [
        {
            "index": choice.index,
            "message": {"role": "assistant", "content": choice.text},
            "finish_reason": finish_reason(choice.finish_reason),
        }
        for choice in record.output.choices
    ]
    return heading(record, "chat.completion") | {"choices": choices, "usage": record.usage.model_dump()}


class ChatStream:
    def __init__(self, body: ChatBody, record: JobRecord) -> None:
        self._body = body
        self._heading = heading(record, "chat.completion.chunk")

    def _chunk(self, index: int, delta: dict[str, Any], reason: str | None = None) -> bytes:
        return frame(
            orjson.dumps(self._heading | {"choices": [{"index": index, "delta": delta, "finish_reason": reason}]})
        )

    def opening(self) -> bytes:
        return b"".join(self._chunk(index, {"role": "assistant", "content": ""}) for index in range(self._body.n))

    def token(self, event: dict[str, Any]) -> bytes:
        return self._chunk(event["index"], {"content": event["text"]}, finish_reason(event.get("finish_reason")))

    def closing(self, record: JobRecord) -> bytes:
        usage = frame(orjson.dumps(self._heading | {"choices": [], "usage": record.usage.model_dump()}))
        return (usage if self._body.stream_options.include_usage else b"") + frame(b"[DONE]")

    def failure(self, problem: Problem) -> bytes:
        return frame(error_json(problem))
