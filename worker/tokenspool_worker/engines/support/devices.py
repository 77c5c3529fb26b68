"""The device that a model runs on, with its cores and its memory."""

import ctypes
import gc
import math
import mmap
import os
import re
from contextlib import suppress
from pathlib import Path

import torch

from tokenspool_shared.errors import StartError
from tokenspool_shared.settings.model import ModelSettings
from tokenspool_worker.engines.support.cuda import gpu_problem, usable_gpus

_CONTAINER_QUOTA = Path("/sys/fs/cgroup/cpu.max")
_OMP_PAUSE_SOFT = 1


def resolve_device(settings: ModelSettings) -> torch.device:
    name = settings.device.strip().lower()
    if name == "auto":
        name = "cuda" if 0 in usable_gpus() else "cpu"
    if name == "cpu":
        return torch.device("cpu")
    named = re.fullmatch(r"cuda(?::([0-9]{1,3}))?", name)
    if named is None:
        raise StartError(f"The device {settings.device!r} is unknown. Use auto, cpu, cuda or cuda:N.")
    index = int(named[1] or 0)
    require_gpu(index, f"The device {settings.device!r}")
    return torch.device("cuda", index)


def require_gpu(index: int, wanted_by: str) -> None:
    if problem := gpu_problem(index):
        raise StartError(f"{wanted_by} needs a GPU that torch can use. {problem}")
    if not torch.backends.cuda.is_built():
        raise StartError(
            f"{wanted_by} needs a GPU, but torch {torch.__version__} was built without CUDA. "
            "Install a CUDA build of torch, or run on the CPU."
        )
    if index not in (usable := usable_gpus()):
        raise StartError(
            f"{wanted_by} needs GPU {index}, but CUDA sees {len(usable)} GPUs, counted from 0. "
            "Check the driver and CUDA_VISIBLE_DEVICES, or run on the CPU."
        )


def steady_context(fitted: int) -> int:
    """Rounds a context down to a power of two, or one and a half times one.

    Free memory differs a little between identical GPUs, and a job that fits one worker should fit the next.
    """
    step = 1 << max(0, fitted.bit_length() - 2)
    return fitted // step * step


def usable_cores(cores: int, quota: Path = _CONTAINER_QUOTA) -> int:
    """A container sees all of its host's cores, and threads past its quota only get it throttled."""
    if hasattr(os, "sched_getaffinity"):
        cores = min(cores, len(os.sched_getaffinity(0)))
    with suppress(OSError, ValueError):
        allowed, period = map(int, quota.read_text().split())
        cores = min(cores, math.ceil(allowed / period))
    return cores


def end_openmp_threads() -> None:
    """End the OpenMP threads that torch started for the calling thread, before another thread runs the model.

    Each thread gets a team of its own. With more threads than cores, GNU OpenMP sleeps between all operators.
    """
    with suppress(AttributeError):
        ctypes.CDLL(None).omp_pause_resource_all(_OMP_PAUSE_SOFT)


def discard(weight: torch.nn.Parameter) -> None:
    """Empty a weight that has been repacked."""
    # A tensor in a mapped checkpoint frees nothing while any other lives, so its pages are given back by hand.
    start = -(-weight.data_ptr() // mmap.PAGESIZE) * mmap.PAGESIZE
    size = (weight.data_ptr() + weight.nbytes - start) // mmap.PAGESIZE * mmap.PAGESIZE
    if size > 0 and weight.is_contiguous() and not weight.untyped_storage().resizable():
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), mmap.MADV_DONTNEED)
    weight.data = weight.new_empty(0)


def return_freed_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()
    # Only glibc has this, and only glibc needs it.
    with suppress(AttributeError, OSError, TypeError):
        ctypes.CDLL(None).malloc_trim(0)
