"""Stops the services of a supervisor that was killed. It runs as a script, with the standard library alone.

The supervisor writes a line to its standard input whenever its children change: their process groups as a JSON list
of lists, in the order for stopping. The end of that input means that the supervisor is gone.
"""

import json
import os
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path


def signal_group(group: int, number: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(group, number)


def is_running(pid: int) -> bool:
    """A process that has exited counts as gone even where nothing reaps it, as in many containers."""
    with suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[:1] != [b"Z"]
    try:
        os.kill(pid, 0)
    except OSError as error:
        return isinstance(error, PermissionError)
    return True


def _watch(patience_s: float) -> None:
    stages: list[list[int]] = []
    for line in sys.stdin:
        stages = json.loads(line)
    for groups in stages:
        deadline = time.monotonic() + patience_s
        for group in groups:
            signal_group(group, signal.SIGTERM)
        while any(map(is_running, groups)) and time.monotonic() < deadline:
            time.sleep(0.05)
        for group in groups:
            signal_group(group, signal.SIGKILL)


if __name__ == "__main__":
    _watch(float(sys.argv[1]))
