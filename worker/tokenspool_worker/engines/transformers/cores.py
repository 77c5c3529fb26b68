"""How many threads the model should use."""

import math
import os
from contextlib import suppress
from pathlib import Path

_CONTAINER_QUOTA = Path("/sys/fs/cgroup/cpu.max")


def usable_cores(cores: int, quota: Path = _CONTAINER_QUOTA) -> int:
    """A container sees all of its host's cores, and threads past its quota only get it throttled."""
    if hasattr(os, "sched_getaffinity"):
        cores = min(cores, len(os.sched_getaffinity(0)))
    with suppress(OSError, ValueError):
        allowed, period = map(int, quota.read_text().split())
        cores = min(cores, math.ceil(allowed / period))
    return cores
