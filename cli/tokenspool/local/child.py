"""One supervised process, across its restarts."""

import os
import signal
import subprocess
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from tokenspool.main import EXIT_CANNOT_START
from tokenspool_shared.errors import StartError
from tokenspool_shared.watchdog import send_signal

_FIRST_PAUSE_S = 0.25
_LONGEST_PAUSE_S = 30
_STEADY_AFTER_S = 60
_TRIES_TO_GET_READY = 3


@dataclass(frozen=True)
class Service:
    """`variables` are added to the supervisor's own. Without an `optional` service the others carry on."""

    name: str
    argv: tuple[str, ...]
    variables: Mapping[str, str] = field(default_factory=dict, repr=False)
    cwd: Path | None = None
    log: Path | None = None
    keep_fds: tuple[int, ...] = ()
    stops_last: bool = False
    optional: bool = False


class Child:
    """Each start leads a process group of its own: Ctrl-C passes it by, and what it spawned can be ended with it."""

    def __init__(self, service: Service) -> None:
        self.service = service
        self.has_been_ready = False
        self.given_up = False
        self.process: subprocess.Popen[bytes] | None = None
        self.restart_at = 0.0
        self._started_at = 0.0
        self._crashes = 0

    def start(self) -> None:
        service = self.service
        self._started_at = time.monotonic()
        try:
            self.process = subprocess.Popen(
                service.argv,
                env={**os.environ, **service.variables},
                cwd=service.cwd,
                stdin=subprocess.DEVNULL,
                pass_fds=service.keep_fds,
                start_new_session=True,
            )
        except OSError as error:
            raise StartError(f"Cannot run {service.argv[0]} for {service.name}: {error.strerror}.") from None

    def reap(self) -> int | None:
        """The exit status, once, when the process has ended. Whatever it left behind is killed."""
        if self.process is None or (status := self.process.poll()) is None:
            return None
        send_signal(-self.process.pid, signal.SIGKILL)
        self.process = None
        return status

    def plan_restart(self, status: int) -> str:
        """Set `restart_at` and say what happened, or raise `StartError` where another start would not help."""
        now = time.monotonic()
        steady = self.has_been_ready and now - self._started_at > _STEADY_AFTER_S
        self._crashes = 1 if steady else self._crashes + 1
        name, ending = self.service.name, _describe(status)
        if status == EXIT_CANNOT_START:
            raise StartError(f"{name} cannot start, for the reason above.{self._log_tail()}")
        if not self.has_been_ready and self._crashes >= _TRIES_TO_GET_READY:
            hint = " The machine may be out of memory." if status == -signal.SIGKILL else ""
            raise StartError(f"{name} {ending}, {self._crashes} times before it was ready.{hint}{self._log_tail()}")
        self.restart_at = now + min(_FIRST_PAUSE_S * 2 ** min(self._crashes - 1, 10), _LONGEST_PAUSE_S)
        return f"{name} {ending}. Starting it again."

    def _log_tail(self) -> str:
        log = self.service.log
        if log is None or not log.exists():
            return ""
        return f" The end of {log}:\n" + "\n".join(log.read_text(errors="replace").splitlines()[-6:])


def _describe(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    return f"was ended by signal {-status} ({signal.strsignal(-status)})"
