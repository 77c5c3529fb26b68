"""When to try again, and when to give up."""

import random
import time

import httpx

from tokenspool.client.errors import ApiError, Unreachable

_PASSING_STATUSES = frozenset({408, 429, 502, 503, 504})
_FIRST_PAUSE_S = 0.1
_LONGEST_PAUSE_S = 5.0


class Backoff:
    """Gives up once failures have followed each other for `retry_for` seconds."""

    def __init__(self, url: httpx.URL, retry_for: float) -> None:
        self._place = str(url.copy_with(userinfo=b"")).rstrip("/")
        self._retry_for = retry_for
        self._failing_since: float | None = None
        self._pause = _FIRST_PAUSE_S

    def note_answer(self) -> None:
        self._failing_since = None

    def note_progress(self) -> None:
        self._pause = _FIRST_PAUSE_S

    def next_pause(self) -> float:
        pause, self._pause = self._pause, min(2 * self._pause, _LONGEST_PAUSE_S)
        return pause * random.uniform(0.5, 1)

    def pause_after(self, failure: httpx.Response | httpx.RequestError) -> float:
        """Seconds until the next try. Raises where that try would be pointless or too late."""
        now = time.monotonic()
        if self._failing_since is None:
            self._failing_since = now
        left = self._failing_since + self._retry_for - now
        if isinstance(failure, httpx.RequestError):
            if left <= 0:
                reason = str(failure).rstrip(".") or type(failure).__name__
                raise Unreachable(f"Cannot reach Tokenspool at {self._place}: {reason}.") from failure
            return min(self.next_pause(), left)
        error = ApiError.of(failure)
        asked = error.retry_after or 0
        if error.status not in _PASSING_STATUSES or asked >= left:
            raise error
        return min(asked + self.next_pause(), left)
