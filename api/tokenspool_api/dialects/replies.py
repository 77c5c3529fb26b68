"""The parts of a reply that several dialects share."""

from collections.abc import Iterable, Mapping
from typing import Any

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
