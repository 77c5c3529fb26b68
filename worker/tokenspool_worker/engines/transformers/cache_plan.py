"""Fits the KV cache and the context to a memory budget."""

import logging
from dataclasses import dataclass

from tokenspool_shared.errors import StartError
from tokenspool_shared.settings.model import ModelSettings

log = logging.getLogger(__name__)

MB = 2**20


@dataclass(frozen=True, slots=True)
class CacheRoom:
    """The bytes that a device gives the cache by default, and the most that it could give."""

    usual: int
    most: int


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
        log.warning("%s The context is lowered to %d; raise `kv_cache_mb` for more.", shortfall, held)
    return CachePlan(pages, min(context, held), pages * page_bytes)
