"""Keeps a worker's leases and its report alive, apart from token output, since a prefill can outlast a lease."""

import logging
import threading
import time
from collections.abc import Callable, Collection

from tokenspool_shared.errors import StoreUnavailable
from tokenspool_shared.store.jobs.claims import ClaimStore
from tokenspool_shared.workers import Command, WorkerReport, WorkerState
from tokenspool_worker.runtime.attempts import Attempts

logger = logging.getLogger(__name__)


class Heartbeat:
    def __init__(
        self,
        store: ClaimStore,
        attempts: Attempts,
        lease: float,
        report: Callable[[], WorkerReport],
        on_command: Callable[[Command], None],
    ) -> None:
        self._store = store
        self._attempts = attempts
        self._lease = lease
        self._report = report
        self._on_command = on_command
        self._due = threading.Event()
        self._stopped = threading.Event()
        self._syncing = threading.Lock()
        self._command_id: str | None = None
        # The ids of jobs that stay here while the worker is not ready.
        self.keep: Collection[str] = ()
        self.connected = False
        # The state that the store last heard of.
        self.reported: WorkerState | None = None

    def nudge(self) -> None:
        self._due.set()

    def listen(self) -> None:
        self._store.listen(self.nudge, self._stopped)

    def run(self) -> None:
        while not self._stopped.is_set():
            self._due.clear()
            self.beat()
            self._due.wait(self._lease / 6 if self.connected else 0.1)

    def leave(self, *, crashed: bool, deadline: float) -> None:
        """Hand back every job and sign off. If Redis stays away, the leases will run out by themselves."""
        self._stopped.set()
        self.keep = ()
        while not self._sync(crashed=crashed, leaving=True) and self._attempts.all() and time.monotonic() < deadline:
            time.sleep(0.1)

    def beat(self) -> bool:
        return self._sync(crashed=False, leaving=False)

    def _sync(self, *, crashed: bool, leaving: bool) -> bool:
        with self._syncing:
            if self._stopped.is_set() and not leaving:
                return True
            claims = {attempt.claim.token: attempt.claim.job_id for attempt in self._attempts.all()}
            report = self._report()
            try:
                reply = self._store.sync(report, claims, keep=self.keep, crashed=crashed, leaving=leaving)
            except StoreUnavailable as error:
                if self.connected:
                    logger.warning("Lost Redis, and will keep trying: %s", error.__cause__)
                self.connected = False
                return False
            self.connected, self.reported = True, report.state
            self._attempts.end(reply.over)
            if reply.command and reply.command.id != self._command_id:
                self._command_id = reply.command.id
                self._on_command(reply.command)
            return True
