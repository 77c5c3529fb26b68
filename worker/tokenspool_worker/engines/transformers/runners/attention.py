"""The attention function that stock model code calls when it runs a packed batch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from transformers import AttentionInterface

from tokenspool_worker.engines.transformers.runners.kv_cache import LayerCache
from tokenspool_worker.engines.transformers.runners.runner import Chunk

# transformers gives a meaning of its own to names that hold "flash", "sdpa" or "paged".
IMPLEMENTATION = "tokenspool"


@dataclass(frozen=True, slots=True)
class Scoring:
    """How a layer turns queries and keys into weights."""

    scale: float
    window: int | None = None
    softcap: float | None = None
    sinks: torch.Tensor | None = None


class Kernel(Protocol):
    """Attention for one step's chunks on one device, over a cache that already holds their keys and values."""

    def attend(self, query: torch.Tensor, cache: LayerCache, scoring: Scoring) -> torch.Tensor:
        """[tokens, heads, size] to the same."""


# From the chunks, the page size and the device.
KernelFactory = Callable[[Sequence[Chunk], int, torch.device], Kernel]
# From a layer's query, key and value, each [tokens, heads, size]. It is called once for each layer, in order.
Attend = Callable[[torch.Tensor, torch.Tensor, torch.Tensor, Scoring], torch.Tensor]


def _attention(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    *,
    packed_attend: Attend,
    scaling: float | None = None,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    scoring = Scoring(scale, options.get("sliding_window"), options.get("softcap"), options.get("s_aux"))
    # Each comes as [1, heads, tokens, size].
    output = packed_attend(query[0].transpose(0, 1), key[0].transpose(0, 1), value[0].transpose(0, 1), scoring)
    return output.unsqueeze(0), None


def register() -> None:
    AttentionInterface.register(IMPLEMENTATION, _attention)
