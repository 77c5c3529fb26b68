"""Float32 linear layers through oneDNN, which on some CPUs is twice as fast as torch's default library."""

from collections.abc import Callable
from functools import partial

import torch

Forward = Callable[[torch.Tensor], torch.Tensor]

# Weights in oneDNN's own layout save a reordering at every step, but are a second copy.
_MOST_PACKED_BYTES = 512 * 2**20
_USUAL_ROWS = 2048


def _linear(weight: torch.Tensor, bias: torch.Tensor | None, activation: str, rows: torch.Tensor) -> torch.Tensor:
    # For GELU, the approximation "none" is the exact function.
    algorithm = "none" if activation == "gelu" else ""
    result: torch.Tensor = torch.ops.mkldnn._linear_pointwise(rows, weight, bias, activation, [], algorithm)
    return result


def _packed(layer: torch.nn.Linear) -> torch.Tensor:
    weight: torch.Tensor = torch.ops.mkldnn._reorder_linear_weight(layer.weight.detach(), _USUAL_ROWS)
    return weight


def use_onednn(model: torch.nn.Module) -> bool:
    """Move the layers that can be moved, and say whether there were any."""
    layers = [
        layer
        for layer in model.modules()
        if type(layer) is torch.nn.Linear and layer.weight.dtype == torch.float32 and layer.weight.is_cpu
        # A device map's hooks have already replaced `forward`.
        if "forward" not in vars(layer)
    ]
    if not layers or not _works():
        return False
    packs = sum(layer.weight.nbytes for layer in layers) <= _MOST_PACKED_BYTES
    weights = {layer: _packed(layer) if packs else layer.weight for layer in layers}
    for layer, weight in weights.items():
        vars(layer)["forward"] = partial(_linear, weight, layer.bias, "none")
    for block in model.modules():
        # In BERT and its kin, such a block is one layer and an activation.
        dense = getattr(block, "dense", None) if hasattr(block, "intermediate_act_fn") else None
        if isinstance(dense, torch.nn.Linear) and dense in weights and "forward" not in vars(block):
            fused = partial(_linear, weights[dense], dense.bias, "gelu")
            if _agree(fused, block, dense.in_features):
                vars(block)["forward"] = fused
    return True


def _works() -> bool:
    """The operators are private to torch, and missing from some builds."""
    layer = torch.nn.Linear(8, 8)
    return _agree(lambda rows: _linear(_packed(layer), layer.bias, "none", rows), layer, 8)


@torch.inference_mode()
def _agree(fast: Forward, stock: Forward, width: int) -> bool:
    rows = torch.randn(2, 8, width, generator=torch.Generator().manual_seed(0))
    try:
        return torch.allclose(fast(rows), stock(rows), atol=1e-5)
    except (AttributeError, RuntimeError, TypeError):
        return False
