"""Keeps services running, and leaves none behind."""

import signal
import time
from collections.abc import Callable
from typing import Any, Self

from tokenspool.local.child import Child, Service
from tokenspool_shared.errors import StartError
from tokenspool_shared.watchdog import Watchdog

_TICK_S = 0.1
# A service that was never ready holds no job, and one that is loading a model may not notice a signal.
_UNREADY_PATIENCE_S = 2


class Supervisor:
    """A context in which SIGINT, SIGTERM and SIGHUP ask for a stop. Leaving it stops every child."""

    def __init__(self, patience_s: float, lock_fd: int, say: Callable[[str], None]) -> None:
        self._patience_s = patience_s
        self._lock_fd = lock_fd
        self._say = say
        self._children: list[Child] = []
        self._signals = 0
        self._old_handlers: dict[int, Any] = {}

    def __enter__(self) -> Self:
        self._watchdog = Watchdog(patience_s=self._patience_s, keep_fds=(self._lock_fd,))
        numbers = [signal.SIGINT, signal.SIGTERM]
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup
            numbers.append(signal.SIGHUP)
        self._old_handlers = {number: signal.signal(number, self._count_signal) for number in numbers}
        return self

    def __exit__(self, *_: object) -> None:
        first, last = self._stages()
        self._stop(first, can_hurry=True)
        self._stop(last, can_hurry=False)
        self._watchdog.close()
        for number, handler in self._old_handlers.items():
            signal.signal(number, handler)

    def start(self, service: Service) -> Child:
        child = Child(service)
        self._children.append(child)
        child.start()
        self._tell_watchdog()
        return child

    def run_until(self, condition: Callable[[], bool]) -> bool:
        """Restart whatever exits. True once the condition holds, and False once a stop is asked for."""
        while not self._signals:
            for child in list(self._children):
                self._tend(child)
            if condition():
                return True
            time.sleep(_TICK_S)
        return False

    def _tend(self, child: Child) -> None:
        if (status := child.reap()) is not None:
            self._tell_watchdog()
            try:
                self._say(child.plan_restart(status))
            except StartError as error:
                if not child.service.optional:
                    raise
                self._say(f"{error} Carrying on without it.")
                self._children.remove(child)
                child.given_up = True
        elif child.process is None and time.monotonic() >= child.restart_at:
            child.start()
            self._tell_watchdog()

    def _stop(self, children: list[Child], *, can_hurry: bool) -> None:
        began = time.monotonic()
        for child in children:
            if child.process:
                child.process.terminate()
        while running := [child for child in children if child.reap() is None and child.process]:
            for child in running:
                patience = self._patience_s if child.has_been_ready or not can_hurry else _UNREADY_PATIENCE_S
                if child.process and (time.monotonic() - began > patience or (can_hurry and self._signals > 1)):
                    child.process.kill()
            time.sleep(_TICK_S / 4)
        self._tell_watchdog()

    def _stages(self) -> list[list[Child]]:
        return [[child for child in self._children if child.service.stops_last == last] for last in (False, True)]

    def _tell_watchdog(self) -> None:
        self._watchdog.watch([[-child.process.pid for child in stage if child.process] for stage in self._stages()])

    def _count_signal(self, *_: object) -> None:
        self._signals += 1
