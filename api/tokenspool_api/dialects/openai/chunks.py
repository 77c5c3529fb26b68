"""The stream of chunks that chat completions and completions share."""

from abc import ABC, abstractmethod

import orjson

from tokenspool_api.dialects.replies import heading, usage_and_timings
from tokenspool_api.dialects.sampling import StreamOptions
from tokenspool_api.http.errors import error_json
from tokenspool_api.http.sse import frame
from tokenspool_api.jobs.dialect import Json
from tokenspool_shared.errors import Problem
from tokenspool_shared.store.jobs.records import JobRecord


def finish_reason(reason: str) -> str:
    return "stop" if reason == "stop_string" else reason


class ChunkStream(ABC):
    """Chunks that hold one choice each. The last choice's ending waits for the job's, and carries the timings."""

    def __init__(self, record: JobRecord, kind: str, choices: int, options: StreamOptions) -> None:
        self._set_heading(heading(record, kind) | ({"usage": None} if options.include_usage else {}))
        self._include_usage = options.include_usage
        self._unfinished = set(range(choices))
        self._last: Json = {}

    def _set_heading(self, fields: Json) -> None:
        self._heading = fields
        # Up to a choice's index: a token with only text is written without building any dict.
        self._start = orjson.dumps(fields)[:-1] + b',"choices":[{"index":'

    @abstractmethod
    def _gain(self, event: Json) -> bytes:
        """The chunk for what a choice gained, if it gained anything."""

    @abstractmethod
    def _ending(self, reason: str) -> Json:
        """The fields of a choice's last chunk."""

    @abstractmethod
    def keep_alive(self) -> bytes: ...

    def _chunk(self, index: int, fields: Json) -> bytes:
        choice = {"index": index, "logprobs": None, "finish_reason": None} | fields
        return frame(orjson.dumps(self._heading | {"choices": [choice]}))

    def opening(self) -> bytes:
        return b""

    def token(self, event: Json) -> bytes:
        if "usage" in event:
            self._set_heading(self._heading | {"usage": event.pop("usage")})
        gain = self._gain(event)
        if "finish_reason" not in event:
            return gain
        ending = self._ending(event["finish_reason"])
        if len(self._unfinished) > 1:
            self._unfinished.discard(event["index"])
            return gain + self._chunk(event["index"], ending)
        self._last = {"index": event["index"], "logprobs": None} | ending
        return gain

    def closing(self, record: JobRecord) -> bytes:
        totals = usage_and_timings(record)
        chunks = [self._heading | {"choices": [self._last], "timings": totals["timings"]}]
        if self._include_usage:
            chunks.append(self._heading | {"choices": []} | totals)
        return b"".join(frame(orjson.dumps(chunk)) for chunk in chunks) + frame(b"[DONE]")

    def failure(self, problem: Problem) -> bytes:
        return frame(error_json(problem))
