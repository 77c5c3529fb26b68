"""How much memory the devices have for a KV cache, and how to give back what loading took."""

import ctypes
import gc
import mmap
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

import psutil
import torch

from tokenspool_worker.engines.transformers.cache_plan import MB, CacheRoom

_CONTAINER_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))
# What a worker takes beside its weights and its cache.
_OVERHEAD = 700 * MB
_USUAL_ON_CPU = 4096 * MB


def cache_room(devices: Collection[torch.device], weights_bytes: int) -> CacheRoom:
    if gpus := [device for device in devices if device.type == "cuda"]:
        # Layers are spread about evenly, and the rest is left for activations and logits.
        free = min(torch.cuda.mem_get_info(gpu)[0] for gpu in gpus) * len(gpus)
        return CacheRoom(usual=int(0.75 * free), most=int(0.9 * free))
    # From the total, not from what is free now, so that like machines give a model the same context.
    spare = max(256 * MB, _total_memory() - weights_bytes - _OVERHEAD)
    return CacheRoom(usual=min(spare // 3, _USUAL_ON_CPU), most=spare)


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


def _total_memory() -> int:
    total = psutil.virtual_memory().total
    for limit in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):
            total = min(total, int(limit.read_text()))
    return int(total)
