"""How much memory a model's weights take."""

from collections.abc import Iterator
from typing import Any

import torch

# Where bitsandbytes and HQQ keep scales that are neither parameters nor buffers.
_SIDE_TABLES = ("quant_state", "absmax", "state2", "SCB", "meta")


def weights_bytes(model: torch.nn.Module) -> int:
    """Packed weights count as packed, with their scales, and tied ones count once."""
    roots = [*model.parameters(), *model.buffers(), *model.modules()]
    sizes = {(tensor.device, tensor.data_ptr()): tensor.nbytes for root in roots for tensor in _plain_tensors(root)}
    return sum(sizes.values())


def _plain_tensors(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, dict):
        inner = list(value.values())
    elif hasattr(value, "__tensor_flatten__"):
        # quanto's tensors claim the type and shape of the weights that they stand for.
        inner = [getattr(value, name) for name in value.__tensor_flatten__()[0]]
    else:
        if isinstance(value, torch.Tensor):
            yield value
        inner = [getattr(value, name, None) for name in _SIDE_TABLES]
    for entry in inner:
        if entry is not None:
            yield from _plain_tensors(entry)
