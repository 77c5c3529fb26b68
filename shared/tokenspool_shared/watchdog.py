"""A watchdog process, which ends this process's children when it dies, even by SIGKILL.

The watchdog runs this file as a script, with the standard library alone. Each line of its input replaces the list of
what to end, and the kernel closes that input however its writer died. Linux's parent-death signal will not do: it
follows the thread that started the child, and macOS lacks it.
"""

import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

# Stages are ended one after another. As in kill(2), a target is a process's id, or a process group's id negated.
Stages = Sequence[Sequence[int]]


class Watchdog:
    """A started watchdog process. Each stage has `patience_s` between SIGTERM and SIGKILL, or gets only SIGKILL."""

    def __init__(self, stages: Stages = (), *, patience_s: float = 0, keep_fds: Sequence[int] = ()) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-I", "-S", __file__, str(patience_s)],
            stdin=subprocess.PIPE,
            bufsize=0,
            pass_fds=keep_fds,
            start_new_session=True,
        )
        self.watch(stages)

    def watch(self, stages: Stages) -> None:
        assert self._process.stdin
        with suppress(BrokenPipeError):
            self._process.stdin.write(json.dumps(stages).encode() + b"\n")

    def close(self) -> None:
        """End the watchdog and nothing else. Call this once the children have ended, since their ids may be reused."""
        if self._process.returncode is None:
            self._process.communicate(b"[]\n")


def send_signal(target: int, number: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.kill(target, number)


def is_running(pid: int) -> bool:
    """Whether a process lives. One that has exited counts as gone even where nothing reaps it, as in containers."""
    with suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[:1] != [b"Z"]
    try:
        os.kill(pid, 0)
    except OSError as error:
        return isinstance(error, PermissionError)
    return True


def _watch(patience_s: float) -> None:
    stages: Stages = ()
    for line in sys.stdin:
        stages = json.loads(line)
    for targets in stages:
        deadline = time.monotonic() + patience_s
        if patience_s:
            for target in targets:
                send_signal(target, signal.SIGTERM)
        while time.monotonic() < deadline and any(is_running(abs(target)) for target in targets):
            time.sleep(0.05)
        for target in targets:
            send_signal(target, signal.SIGKILL)


if __name__ == "__main__":
    _watch(float(sys.argv[1]))
