"""Attention on any device: gather each sequence's pages, and attend to sequences of like size together."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from torch.nn.functional import scaled_dot_product_attention

from tokenspool_worker.engines.transformers.runners.attention import Scoring
from tokenspool_worker.engines.transformers.runners.kv_cache import LayerCache
from tokenspool_worker.engines.transformers.runners.runner import Chunk


class _Group:
    """Chunks padded to one shape. Padding repeats a chunk's last query and key, so it reads nothing unwritten."""

    def __init__(self, members: list[tuple[int, Chunk]], page_size: int, device: torch.device) -> None:
        queries = np.arange(max(len(chunk.tokens) for _, chunk in members))
        keys = np.arange(max(chunk.end for _, chunk in members))
        rows, positions, slots = [], [], []
        for first_row, chunk in members:
            offsets, held = np.minimum(queries, len(chunk.tokens) - 1), np.minimum(keys, chunk.end - 1)
            rows.append(first_row + offsets)
            positions.append(chunk.start + offsets)
            slots.append(np.array(chunk.pages)[held // page_size] * page_size + held % page_size)
        self.rows, self._positions, self.slots = (
            torch.from_numpy(np.stack(each)).to(device, non_blocking=True) for each in (rows, positions, slots)
        )
        self._masks: dict[tuple[int | None, int], torch.Tensor] = {}

    def mask(self, window: int | None, sharing: int) -> torch.Tensor:
        """[sequences, 1, sharing * queries, keys], true where a query may look."""
        if (window, sharing) not in self._masks:
            keys = torch.arange(self.slots.shape[1], device=self.slots.device)
            positions = self._positions.repeat(1, sharing)[:, None, :, None]
            mask = keys <= positions
            self._masks[window, sharing] = mask & (keys > positions - window) if window else mask
        return self._masks[window, sharing]


class GatherKernel:
    def __init__(self, chunks: Sequence[Chunk], page_size: int, device: torch.device) -> None:
        alike = defaultdict(list)
        row = 0
        for chunk in chunks:
            alike[(len(chunk.tokens) // 8).bit_length(), (chunk.end // 256).bit_length()].append((row, chunk))
            row += len(chunk.tokens)
        self._groups = [_Group(members, page_size, device) for members in alike.values()]

    def attend(self, query: torch.Tensor, cache: LayerCache, scoring: Scoring) -> torch.Tensor:
        tokens, heads, size = query.shape
        _, kv_heads, value_size = cache.values.data.shape
        output = query.new_empty(tokens, heads, value_size)
        for group in self._groups:
            sequences, length = group.rows.shape
            # The heads that share a key head become more queries of it, so that keys need no repeating.
            queries = query[group.rows].transpose(1, 2).reshape(sequences, kv_heads, -1, size)
            keys, values = cache.keys.read(group.slots), cache.values.read(group.slots)
            mask = group.mask(scoring.window, heads // kv_heads)
            if scoring.softcap is None and scoring.sinks is None:
                mixed = scaled_dot_product_attention(queries, keys, values, mask, scale=scoring.scale)
            else:
                mixed = _unfused_weights(queries, keys, mask, scoring).to(values.dtype) @ values
            output[group.rows] = mixed.reshape(sequences, heads, length, value_size).transpose(1, 2)
        return output


def _unfused_weights(queries: torch.Tensor, keys: torch.Tensor, mask: torch.Tensor, scoring: Scoring) -> torch.Tensor:
    scores = (queries @ keys.mT).float() * scoring.scale
    if scoring.softcap is not None:
        scores = (scores / scoring.softcap).tanh() * scoring.softcap
    scores = scores.masked_fill(~mask, -torch.inf)
    total = scores.logsumexp(dim=-1, keepdim=True)
    if scoring.sinks is not None:
        _, kv_heads, rows, _ = queries.shape
        sinks = scoring.sinks.float().repeat_interleave(kv_heads * rows // len(scoring.sinks))
        total = total.logaddexp(sinks.view(1, kv_heads, rows, 1))
    return (scores - total).exp()
