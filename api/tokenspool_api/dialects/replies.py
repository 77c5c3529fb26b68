"""What the replies of OpenAI's routes share."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from typing import Any

import orjson

from tokenspool_api.dialects.sampling import StreamOptions
from tokenspool_api.errors import error_json
from tokenspool_api.sse import frame
from tokenspool_shared.errors import Problem
from tokenspool_shared.outputs import Choice, Generated
from tokenspool_shared.store.jobs.records import JobRecord

# A `TokenEvent` or one of its log-probabilities, as parsed JSON that leaves out what is None.
Json = dict[str, Any]


def heading(record: JobRecord, kind: str) -> Json:
    return {"id": record.id, "object": kind, "created": int(record.created_at), "model": record.model}


def cached_tokens(record: JobRecord) -> int:
    """A client subtracts this from the prompt, which may be shorter after the job started over on another tokenizer."""
    return min(record.timings.cached_tokens, record.usage.prompt_tokens)


def accounts(record: JobRecord) -> Json:
    usage = record.usage.model_dump() | {"prompt_tokens_details": {"cached_tokens": cached_tokens(record)}}
    return {"usage": usage, "timings": record.timings.model_dump()}


def choices_of(record: JobRecord) -> list[Choice]:
    assert isinstance(record.output, Generated)
    return record.output.choices


def finish_reason(reason: str) -> str:
    return "stop" if reason == "stop_string" else reason


def logprobs_of(choice: Choice) -> list[Json]:
    """As a stream's events carry them."""
    return [token.model_dump(exclude_none=True) for token in choice.logprobs or ()]


def spell_logprobs(tokens: Iterable[Mapping[str, Any]]) -> list[Json]:
    """Special tokens have no place in the text, so they have none here."""
    return [
        _spell_logprob(token) | {"top_logprobs": [_spell_logprob(rival) for rival in token["top_logprobs"]]}
        for token in tokens
        if not token["special"]
    ]


def _spell_logprob(token: Mapping[str, Any]) -> Json:
    return {"token": token["token"], "logprob": token["logprob"], "bytes": token["bytes"]}


class ChunkStream(ABC):
    """Chunks that hold one choice each. The last choice's ending waits for the job's, and carries the timings."""

    def __init__(self, record: JobRecord, kind: str, choices: int, options: StreamOptions) -> None:
        self._heading = heading(record, kind) | ({"usage": None} if options.include_usage else {})
        # Up to a choice's index: a plain token is spelt without building any dict.
        self._start = orjson.dumps(self._heading)[:-1] + b',"choices":[{"index":'
        self._include_usage = options.include_usage
        self._unfinished = choices
        self._last: Json = {}

    @abstractmethod
    def _gain(self, event: Json) -> bytes:
        """The chunk for what a choice gained, if it gained anything."""

    @abstractmethod
    def _ending(self, reason: str) -> Json:
        """The fields of a choice's last chunk."""

    def _chunk(self, index: int, fields: Json) -> bytes:
        choice = {"index": index, "logprobs": None, "finish_reason": None} | fields
        return frame(orjson.dumps(self._heading | {"choices": [choice]}))

    def opening(self) -> bytes:
        return b""

    def token(self, event: Json) -> bytes:
        gain = self._gain(event)
        if "finish_reason" not in event:
            return gain
        ending = self._ending(event["finish_reason"])
        self._unfinished -= 1
        if self._unfinished:
            return gain + self._chunk(event["index"], ending)
        self._last = {"index": event["index"], "logprobs": None} | ending
        return gain

    def closing(self, record: JobRecord) -> bytes:
        totals = accounts(record)
        chunks = [self._heading | {"choices": [self._last], "timings": totals["timings"]}]
        if self._include_usage:
            chunks.append(self._heading | {"choices": []} | totals)
        return b"".join(frame(orjson.dumps(chunk)) for chunk in chunks) + frame(b"[DONE]")

    def failure(self, problem: Problem) -> bytes:
        return frame(error_json(problem))
