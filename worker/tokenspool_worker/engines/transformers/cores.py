"""How many threads the model should use."""

import ctypes
import math
import os
from contextlib import suppress
from pathlib import Path

_CONTAINER_QUOTA = Path("/sys/fs/cgroup/cpu.max")
_OMP_PAUSE_SOFT = 1


def usable_cores(cores: int, quota: Path = _CONTAINER_QUOTA) -> int:
    """A container sees all of its host's cores, and threads past its quota only get it throttled."""
    if hasattr(os, "sched_getaffinity"):
        cores = min(cores, len(os.sched_getaffinity(0)))
    with suppress(OSError, ValueError):
        allowed, period = map(int, quota.read_text().split())
        cores = min(cores, math.ceil(allowed / period))
    return cores


def dismiss_thread_team() -> None:
    """End the OpenMP threads that torch started for the calling thread, before another thread runs the model.

    Each thread gets a team of its own. With more threads than cores, GNU OpenMP sleeps between all operators.
    """
    with suppress(AttributeError):
        ctypes.CDLL(None).omp_pause_resource_all(_OMP_PAUSE_SOFT)
