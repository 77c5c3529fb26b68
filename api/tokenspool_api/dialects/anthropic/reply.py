"""A job as Anthropic's message, whole and streamed, and Anthropic's errors."""

from typing import Literal

import orjson
from pydantic import Field

from tokenspool_api.dialects.replies import Piece, cached_tokens, choices_of, pieces_of, whole_event
from tokenspool_api.http.bodies import parse_json
from tokenspool_api.http.sse import frame
from tokenspool_api.jobs.dialect import Json
from tokenspool_shared.errors import Problem, Refusal
from tokenspool_shared.frozen import Frozen
from tokenspool_shared.store.jobs.records import JobRecord

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    410: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}
# For each kind of piece: the type of the delta that carries it, and the field that holds its text.
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}
# The protocol wants each of these fields, even where it is null.
_NO_STOP: Json = dict.fromkeys(("stop_reason", "stop_sequence", "stop_details", "container"))
_NO_USAGE: Json = {
    **dict.fromkeys(("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens", "output_tokens"), 0),
    **dict.fromkeys(("cache_creation", "inference_geo", "output_tokens_details", "server_tool_use", "service_tier")),
}
# Clients drop a thinking block that has no signature. Nothing checks it when it comes back.
_SIGNATURE = "unsigned"
# Well within what the libraries that write a reply can nest.
_DEEPEST_INPUT = 128


class MessageError(Frozen):
    type: str
    message: str
    param: str | None
    code: str
    details: dict[str, str] = Field(description="`error_code` repeats `code`, where Anthropic's SDK looks for it.")


class MessageErrorReply(Frozen):
    type: Literal["error"] = "error"
    error: MessageError


def error_json(problem: Problem) -> bytes:
    kind = _ERROR_TYPES.get(problem.status, "api_error" if problem.status >= 500 else "invalid_request_error")
    # Agents know by these words that they must compact their conversation.
    cue = "prompt is too long: " if problem.code == "context_length_exceeded" else ""
    message, details = cue + problem.message, {"error_code": problem.code}
    error = MessageError(type=kind, message=message, param=problem.param, code=problem.code, details=details)
    return orjson.dumps(MessageErrorReply(error=error).model_dump())


def _outline(record: JobRecord) -> Json:
    """The message before it has any content. The prompt's tokens are counted only once a worker has the job."""
    return {
        "id": f"msg_{record.id.removeprefix('job_')}",
        "type": "message",
        "role": "assistant",
        "model": record.model,
        "content": [],
        **_NO_STOP,
        "usage": _NO_USAGE,
    }


def _stop(record: JobRecord) -> Json:
    [choice] = choices_of(record)
    asked = record.envelope.options
    # Any other stop string is the model's own way to end its turn.
    sequence = choice.stop_string if choice.stop_string in asked["stop"] else None
    if choice.finish_reason == "length":
        reason = "model_context_window_exceeded" if choice.tokens < asked["max_tokens"] else "max_tokens"
    else:
        reason = "tool_use" if choice.finish_reason == "tool_calls" else "stop_sequence" if sequence else "end_turn"
    return _NO_STOP | {"stop_reason": reason, "stop_sequence": sequence}


def _usage_and_timings(record: JobRecord) -> Json:
    """Anthropic's counts of input do not overlap: they add up to the prompt."""
    usage = _NO_USAGE | {
        "input_tokens": record.usage.prompt_tokens - cached_tokens(record),
        "cache_read_input_tokens": cached_tokens(record),
        "output_tokens": record.usage.completion_tokens,
        "output_tokens_details": {"thinking_tokens": choices_of(record)[0].reasoning_tokens},
    }
    return {"usage": usage, "timings": record.timings.model_dump()}


def _input(arguments: str) -> Json:
    """A call's `input`, which must be an object. Broken arguments are wrapped, so that no tool runs on a guess."""
    try:
        return parse_json(arguments.encode() or b"{}", _DEEPEST_INPUT)
    except Refusal:
        return {"INVALID_JSON": arguments}


def _block(piece: Piece, text: str) -> Json:
    if piece.kind == "call":
        call = {"type": "tool_use", "id": piece.call_id, "name": piece.name}
        return call | {"input": _input(text), "caller": {"type": "direct"}}
    if piece.kind == "reasoning":
        return {"type": "thinking", "thinking": text, "signature": _SIGNATURE if text else ""}
    return {"type": "text", "text": text, "citations": None}


def render(record: JobRecord) -> Json:
    content = [_block(piece, piece.text) for piece in pieces_of(whole_event(choices_of(record)[0]))]
    return _outline(record) | {"content": content} | _stop(record) | _usage_and_timings(record)


def _event(kind: str, **fields: object) -> bytes:
    return frame(orjson.dumps({"type": kind, **fields}), kind)


class MessageStream:
    """A message's stream. One content block is open at a time."""

    def __init__(self, record: JobRecord) -> None:
        self._record = record
        self._index = -1
        self._open: str | None = None

    def opening(self) -> bytes:
        return _event("message_start", message=_outline(self._record))

    def keep_alive(self) -> bytes:
        return _event("ping")

    def token(self, event: Json) -> bytes:
        frames = b""
        for piece in pieces_of(event):
            if piece.call_id or piece.kind != self._open:
                frames += self._end_block()
                self._index, self._open = self._index + 1, piece.kind
                frames += _event("content_block_start", index=self._index, content_block=_block(piece, ""))
            if piece.text:
                frames += self._delta(*_DELTAS[piece.kind], piece.text)
        return frames

    def closing(self, record: JobRecord) -> bytes:
        ending = _event("message_delta", delta=_stop(record), **_usage_and_timings(record))
        return self._end_block() + ending + _event("message_stop")

    def failure(self, problem: Problem) -> bytes:
        return frame(error_json(problem), "error")

    def _delta(self, kind: str, field: str, text: str) -> bytes:
        return _event("content_block_delta", index=self._index, delta={"type": kind, field: text})

    def _end_block(self) -> bytes:
        if self._open is None:
            return b""
        signature = self._delta("signature_delta", "signature", _SIGNATURE) if self._open == "reasoning" else b""
        return signature + _event("content_block_stop", index=self._index)
