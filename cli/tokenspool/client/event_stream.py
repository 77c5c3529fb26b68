"""Reads a job's events, each once, across any number of connections."""

import json
from collections.abc import Iterator

import httpx

from tokenspool.client.calls import Calls, job_path
from tokenspool.client.errors import ApiError, Backoff, JobFailed
from tokenspool_shared.events import QueuedEvent, StartedEvent, TokenEvent
from tokenspool_shared.jobs import Job
from tokenspool_shared.sse import SseParser

# The last event of a stream is the finished job.
Event = QueuedEvent | StartedEvent | TokenEvent | Job
EVENT_TYPES: dict[str, type[Event]] = {"queued": QueuedEvent, "started": StartedEvent, "token": TokenEvent, "done": Job}


def text_of(event: Event) -> str:
    """What an event adds to the first choice. Raises `JobFailed` for an ending that leaves the text unfinished."""
    if isinstance(event, Job) and event.status != "completed":
        raise JobFailed(event)
    return event.text if isinstance(event, TokenEvent) and event.index == 0 else ""


class EventStream:
    def __init__(self, calls: Calls, job: Job | str, after: int) -> None:
        self._http = calls.http
        self._path = f"{job_path(job)}/stream"
        self._backoff = Backoff(calls.http.base_url, calls.retry_for)
        self._last_id = after
        self._parser = SseParser()

    def request(self) -> httpx.Request:
        """The next connection. Half an event from the last one is dropped, and comes again."""
        self._parser = SseParser()
        resume = {"Last-Event-ID": str(self._last_id)} if self._last_id else {}
        return self._http.build_request("GET", self._path, headers={"Accept": "text/event-stream"} | resume)

    def accepts(self, response: httpx.Response) -> bool:
        if response.is_success and response.headers.get("Content-Type", "").startswith("text/event-stream"):
            self._backoff.reset_deadline()
            return True
        return False

    def pause_after(self, failure: httpx.Response | httpx.RequestError | None) -> float:
        """Seconds until the next connection. `None` is a stream that closed early, as when an API shuts down."""
        return self._backoff.next_pause() if failure is None else self._backoff.pause_after(failure)

    def feed(self, chunk: bytes) -> Iterator[Event]:
        for name, data, event_id in self._parser.feed(chunk):
            if name == "error":
                error = json.loads(data)["error"]
                raise ApiError(error["message"], code=error.get("code"), param=error.get("param"))
            if event_id is not None and name != "done":
                if int(event_id) <= self._last_id:
                    continue
                self._last_id = int(event_id)
                self._backoff.reset_pause()
            # A newer server may send kinds of event that this client does not know.
            if name in EVENT_TYPES:
                yield EVENT_TYPES[name].model_validate_json(data)
