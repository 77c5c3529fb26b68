"""Carries output to the store, so that the engine never waits for Redis."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from tokenspool_shared.errors import Problem, StoreUnavailable
from tokenspool_shared.outputs import Output
from tokenspool_shared.store.jobs.claims import ClaimStore, Write
from tokenspool_worker.runtime.attempts import Attempt, Attempts

T = TypeVar("T")


def persistently(call: Callable[..., T], *arguments: object) -> T:
    """Repeat a store call, unchanged, until Redis takes it."""
    while True:
        try:
            return call(*arguments)
        except StoreUnavailable:
            time.sleep(0.1)


class Writer:
    """Sends whatever has piled up in one call. No timer holds a token back."""

    def __init__(self, store: ClaimStore, attempts: Attempts) -> None:
        self._store = store
        self._attempts = attempts
        self._pending: dict[Attempt, Write] = {}
        self._changed = threading.Condition()

    @contextmanager
    def step(self) -> Iterator[Callable[[Attempt], Write]]:
        """Gives each attempt's pending write, to add to. All that is added within one block travels together."""
        with self._changed:
            yield self._write_of
            if self._pending:
                self._changed.notify()

    def end(self, attempt: Attempt, ending: Output | Problem) -> None:
        with self.step() as write_of:
            write_of(attempt).ending = ending

    def _write_of(self, attempt: Attempt) -> Write:
        if attempt not in self._pending:
            self._pending[attempt] = Write(attempt.claim.job_id, attempt.claim.token, attempt.seq)
        return self._pending[attempt]

    def run(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._pending)
                taken, self._pending = self._pending, {}
                for attempt, write in taken.items():
                    attempt.seq += len(write.events)
                    if isinstance(write.ending, Problem):
                        attempt.problem = write.ending
            self._attempts.end(persistently(self._store.write, list(taken.values())))
