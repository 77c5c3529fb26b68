"""A chat completion, whole and streamed."""

import orjson

from tokenspool_api.dialects.chat import ChatBody
from tokenspool_api.dialects.replies import (
    ChunkStream,
    Json,
    accounts,
    choices_of,
    finish_reason,
    heading,
    logprobs_of,
    spell_logprobs,
)
from tokenspool_api.sse import frame
from tokenspool_shared.outputs import Choice
from tokenspool_shared.store.jobs.records import JobRecord

_PLAIN_CHUNK = b'%b%d,"delta":{"content":%b},"logprobs":null,"finish_reason":null}]}'


def _reasoning(text: str | None) -> Json:
    """Under both of the names that clients look for."""
    return {"reasoning": text, "reasoning_content": text} if text else {}


def _calls(calls: list[Json] | None, functions: bool) -> Json:
    """`functions`: the request used the older spelling, which knows one call."""
    if not calls:
        return {}
    return {"function_call": calls[0]["function"]} if functions else {"tool_calls": calls}


def _reason(reason: str, functions: bool) -> str:
    return "function_call" if functions and reason == "tool_calls" else finish_reason(reason)


def _choice(choice: Choice, functions: bool) -> Json:
    calls = [
        {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
        for call in choice.tool_calls
    ]
    message = {"role": "assistant", "content": choice.text or (None if calls else ""), "refusal": None}
    logprobs = None if choice.logprobs is None else {"content": spell_logprobs(logprobs_of(choice)), "refusal": None}
    return {
        "index": choice.index,
        "message": message | _reasoning(choice.reasoning) | _calls(calls, functions),
        "logprobs": logprobs,
        "finish_reason": _reason(choice.finish_reason, functions),
    }


def render(record: JobRecord) -> Json:
    choices = [_choice(choice, "functions" in record.envelope.options) for choice in choices_of(record)]
    return heading(record, "chat.completion") | {"choices": choices} | accounts(record)


class ChatStream(ChunkStream):
    def __init__(self, body: ChatBody, record: JobRecord) -> None:
        super().__init__(record, "chat.completion.chunk", body.n, body.stream_options)
        self._n = body.n
        self._functions = bool(body.functions)

    def opening(self) -> bytes:
        return b"".join(self._chunk(index, {"delta": {"role": "assistant", "content": ""}}) for index in range(self._n))

    def _gain(self, event: Json) -> bytes:
        text = event["text"]
        if len(event) == 2:
            return frame(_PLAIN_CHUNK % (self._start, event["index"], orjson.dumps(text))) if text else b""
        delta = {"content": text} if text else {}
        delta |= _reasoning(event.get("reasoning")) | _calls(event.get("tool_calls"), self._functions)
        logprobs = spell_logprobs(event.get("logprobs", ()))
        if not delta and not logprobs:
            return b""
        return self._chunk(
            event["index"], {"delta": delta, "logprobs": {"content": logprobs, "refusal": None} if logprobs else None}
        )

    def _ending(self, reason: str) -> Json:
        return {"delta": {}, "finish_reason": _reason(reason, self._functions)}
