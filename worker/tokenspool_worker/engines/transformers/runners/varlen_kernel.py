"""Attention on CUDA by torch's variable-length flash kernel, which reads pages in place."""

import inspect
from collections.abc import Callable, Sequence
from itertools import accumulate

import torch
from torch.nn.attention.varlen import varlen_attn

from tokenspool_worker.engines.transformers.runners.attention import Scoring
from tokenspool_worker.engines.transformers.runners.kv_cache import LayerCache
from tokenspool_worker.engines.transformers.runners.runner import Chunk

# The kernel takes only multiples of this.
PAGE_SIZE = 256


def takes_pages() -> bool:
    return "block_table" in inspect.signature(varlen_attn).parameters


class VarlenKernel:
    def __init__(
        self, chunks: Sequence[Chunk], page_size: int, device: torch.device, flash: Callable[..., object] = varlen_attn
    ) -> None:
        def upload(numbers: Sequence[object]) -> torch.Tensor:
            return torch.tensor(numbers, dtype=torch.int32).to(device, non_blocking=True)

        queries, keys = [len(chunk.tokens) for chunk in chunks], [chunk.end for chunk in chunks]
        width = max(len(chunk.pages) for chunk in chunks)
        self._flash = flash
        self._page_size = page_size
        self._bounds = upload([0, *accumulate(queries)]), upload([0, *accumulate(keys)]), max(queries), max(keys)
        self._lengths = upload(keys)
        self._table = upload([chunk.pages + [0] * (width - len(chunk.pages)) for chunk in chunks])

    def attend(self, query: torch.Tensor, cache: LayerCache, scoring: Scoring) -> torch.Tensor:
        keys, values = (slots.data.unflatten(0, (-1, self._page_size)) for slots in (cache.keys, cache.values))
        output = self._flash(
            query.contiguous(),
            keys,
            values,
            *self._bounds,
            scale=scoring.scale,
            window_size=(scoring.window - 1 if scoring.window else -1, 0),
            enable_gqa=query.shape[1] != keys.shape[2],
            seqused_k=self._lengths,
            block_table=self._table,
        )
        assert isinstance(output, torch.Tensor)
        return output
