"""Sizes the KV cache: its options, the memory that the devices have for it, and the context that fits."""

import logging
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

from tokenspool_shared.errors import StartError
from tokenspool_shared.settings.model import ModelSettings
from tokenspool_worker.engines.support.devices import steady_context

log = logging.getLogger(__name__)

MB = 2**20
_CONTAINER_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))
# What a worker takes beside its weights and its cache.
_OVERHEAD = 700 * MB
_USUAL_ON_CPU = 4096 * MB


@dataclass(frozen=True, slots=True)
class CacheOptions:
    int8: bool = False
    # By default, whatever suits the attention kernel.
    page_size: int | None = None

    @classmethod
    def of(cls, settings: ModelSettings) -> "CacheOptions":
        dtype = settings.engine_option.get("kv_cache_dtype", "auto")
        if dtype not in ("auto", "int8"):
            raise StartError(f"The engine option kv_cache_dtype is {dtype!r}. Use auto or int8.")
        page_size = settings.engine_option.get("page_size")
        if page_size is not None and (type(page_size) is not int or not 1 <= page_size <= 4096):
            raise StartError(f"The engine option page_size is {page_size!r}. Use a whole number from 1 to 4096.")
        return cls(dtype == "int8", page_size)


@dataclass(frozen=True, slots=True)
class CacheRoom:
    """The bytes that a device gives the cache by default, and the most that it could give."""

    usual: int
    most: int
    from_free_memory: bool = False


@dataclass(frozen=True, slots=True)
class CachePlan:
    pages: int
    context: int
    size_bytes: int


def plan_cache(settings: ModelSettings, room: CacheRoom, context: int, page_size: int, token_bytes: int) -> CachePlan:
    page_bytes = page_size * token_bytes
    sequence_bytes = -(-context // page_size) * page_bytes
    if settings.kv_cache_mb:
        budget = settings.kv_cache_mb * MB
    else:
        budget = min(room.usual, settings.slots * sequence_bytes)
        if settings.context:
            budget = max(budget, min(room.most, sequence_bytes))
    pages = budget // page_bytes
    held = pages * page_size
    if held < context:
        shortfall = (
            f"The KV cache's {budget // MB} MB hold {held} tokens, "
            f"and a context of {context} needs {-(-sequence_bytes // MB)} MB."
        )
        if settings.context or not pages:
            raise StartError(f"{shortfall} Raise `kv_cache_mb`, lower `context` or use a smaller model.")
        if room.from_free_memory and not settings.kv_cache_mb:
            held = steady_context(held)
        log.warning("%s The context is lowered to %d; raise `kv_cache_mb` for more.", shortfall, held)
    return CachePlan(pages, min(context, held), pages * page_bytes)


def cache_room(devices: Collection[torch.device], weights_bytes: int) -> CacheRoom:
    if gpus := [device for device in devices if device.type == "cuda"]:
        # Layers are spread about evenly, and the rest is left for activations and logits.
        free = min(torch.cuda.mem_get_info(gpu)[0] for gpu in gpus) * len(gpus)
        return CacheRoom(usual=int(0.75 * free), most=int(0.9 * free), from_free_memory=True)
    # From the total, not from what is free now, so that like machines give a model the same context.
    spare = max(256 * MB, _total_memory() - weights_bytes - _OVERHEAD)
    return CacheRoom(usual=min(spare // 3, _USUAL_ON_CPU), most=spare)


def _total_memory() -> int:
    total = psutil.virtual_memory().total
    for limit in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):
            total = min(total, int(limit.read_text()))
    return int(total)
