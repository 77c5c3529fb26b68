"""Stops the services of a supervisor that was killed. It runs as a script, with the standard library alone.

The supervisor writes a line to its standard input whenever its children change: their process groups as a JSON list
of lists, in the order for stopping. The end of that input means that the supervisor is gone.
"""

import json
import os
import signal
import sys
import time


def signal_group(group: int, number: int) -> bool:
    """Whether the group still has a process."""
    try:
        os.killpg(group, number)
    except (ProcessLookupError, PermissionError):
        return False
    return True


def _watch(patience_s: float) -> None:
    stages: list[list[int]] = []
    for line in sys.stdin:
        stages = json.loads(line)
    for groups in stages:
        deadline = time.monotonic() + patience_s
        alive = [group for group in groups if signal_group(group, signal.SIGTERM)]
        while alive and time.monotonic() < deadline:
            time.sleep(0.05)
            alive = [group for group in alive if signal_group(group, 0)]
        for group in alive:
            signal_group(group, signal.SIGKILL)


if __name__ == "__main__":
    _watch(float(sys.argv[1]))
