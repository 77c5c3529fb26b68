"""A response's stream. It is a function of the job's log, so a reader resumes by skipping what it has."""

import orjson

from tokenspool_api.dialects.replies import Json, choices_of
from tokenspool_api.dialects.responses.outputs import OutputItems
from tokenspool_api.dialects.responses.reply import error_of, outline, render, status_of
from tokenspool_api.errors import error_detail
from tokenspool_api.sse import frame
from tokenspool_shared.errors import Problem
from tokenspool_shared.store.jobs.records import JobRecord

# These end one stream, while its job may go on.
_STREAM_FAULTS = ("server_stopping", "stream_diverged")


class ResponseStream:
    def __init__(self, record: JobRecord, starting_after: int = -1) -> None:
        self._record = record
        self._after = starting_after
        self._number = -1
        self._frames: list[bytes] = []
        self._output = OutputItems(record, self._tell)

    def _tell(self, kind: str, fields: Json) -> None:
        self._number += 1
        if self._number > self._after:
            self._frames.append(frame(orjson.dumps({"type": kind, "sequence_number": self._number, **fields}), kind))

    def _flush(self) -> bytes:
        frames, self._frames = self._frames, []
        return b"".join(frames)

    def opening(self) -> bytes:
        first = "queued" if self._record.envelope.options["background"] else "in_progress"
        self._tell("response.created", {"response": outline(self._record, first)})
        self._tell("response.in_progress", {"response": outline(self._record, "in_progress")})
        return self._flush()

    def token(self, event: Json) -> bytes:
        self._output.take(event)
        return self._flush()

    def closing(self, record: JobRecord) -> bytes:
        if not self._output.items:
            # A batch's line keeps no log.
            self._output.take_whole(choices_of(record)[0])
        status = status_of(record)
        self._tell(f"response.{status}", {"response": render(record, self._output.finish(status))})
        return self._flush()

    def failure(self, problem: Problem) -> bytes:
        """The nested `error` is what makes OpenAI's clients raise."""
        detail = error_detail(problem)
        error = detail | {"type": "error", "error": detail}
        if problem.code in _STREAM_FAULTS:
            # It takes no number of its own, or a reader that resumes after it would miss an event.
            return frame(orjson.dumps(error | {"sequence_number": max(self._number, self._after)}), "error")
        output = self._output.finish("incomplete")
        self._tell("error", error)
        response = outline(self._record, "cancelled" if problem.code == "cancelled" else "failed")
        self._tell("response.failed", {"response": response | {"output": output, "error": error_of(problem)}})
        return self._flush()
