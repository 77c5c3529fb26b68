"""The parts of a reply that several dialects share."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal, NamedTuple

from tokenspool_api.jobs.dialect import Json
from tokenspool_shared.outputs import Choice, Generated
from tokenspool_shared.store.jobs.records import JobRecord


def heading(record: JobRecord, kind: str) -> Json:
    return {"id": record.id, "object": kind, "created": int(record.created_at), "model": record.model}


def cached_tokens(record: JobRecord) -> int:
    """The cached tokens, capped at the prompt, which can shrink when a job starts over on another tokenizer."""
    return min(record.timings.cached_tokens, record.usage.prompt_tokens)


def usage_and_timings(record: JobRecord) -> Json:
    usage = record.usage.model_dump() | {"prompt_tokens_details": {"cached_tokens": cached_tokens(record)}}
    return {"usage": usage, "timings": record.timings.model_dump()}


def choices_of(record: JobRecord) -> list[Choice]:
    assert isinstance(record.output, Generated)
    return record.output.choices


class Piece(NamedTuple):
    """A stretch of reasoning, of text or of one call's arguments. Only a call's first piece has its id and name."""

    kind: Literal["reasoning", "text", "call"]
    text: str
    call_id: str | None = None
    name: str = ""


def pieces_of(event: Json) -> Iterator[Piece]:
    """What a token event adds, in the order in which the model wrote it. Only a call's first piece may be empty."""
    if event.get("reasoning"):
        yield Piece("reasoning", event["reasoning"])
    text, start, offsets = event["text"], 0, iter(event.get("call_offsets", ()))
    for call in event.get("tool_calls", ()):
        function = call["function"]
        if "id" in call:
            offset = next(offsets, len(text))
            if offset > start:
                yield Piece("text", text[start:offset])
            start = offset
            yield Piece("call", function["arguments"], call["id"], function["name"])
        elif function["arguments"]:
            yield Piece("call", function["arguments"])
    if start < len(text):
        yield Piece("text", text[start:])


def whole_event(choice: Choice) -> Json:
    """One token event that stands for all those of a finished choice."""
    event = choice.model_dump(exclude_none=True)
    return event | {"tool_calls": [{"id": call["id"], "function": call} for call in event["tool_calls"]]}


def logprobs_of(choice: Choice) -> list[Json]:
    """A choice's log-probabilities, as a stream's events carry them."""
    return [token.model_dump(exclude_none=True) for token in choice.logprobs or ()]


def render_logprobs(tokens: Iterable[Mapping[str, Any]]) -> list[Json]:
    """Log-probabilities in OpenAI's form. Like the text, they leave out special tokens."""
    return [
        _render_logprob(token) | {"top_logprobs": [_render_logprob(rival) for rival in token["top_logprobs"]]}
        for token in tokens
        if not token["special"]
    ]


def _render_logprob(token: Mapping[str, Any]) -> Json:
    return {"token": token["token"], "logprob": token["logprob"], "bytes": token["bytes"]}


def encoder_usage(record: JobRecord) -> Json:
    usage = {"prompt_tokens": record.usage.prompt_tokens, "total_tokens": record.usage.total_tokens}
    return {"usage": usage, "timings": record.timings.model_dump()}
