"""Float32 linear layers through oneDNN, which on some CPUs is twice as fast as torch's default library."""

from functools import partial

import torch


def _linear(layer: torch.nn.Linear, rows: torch.Tensor) -> torch.Tensor:
    result: torch.Tensor = torch.ops.mkldnn._linear_pointwise(rows, layer.weight, layer.bias, "none", [], "")
    return result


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
    for layer in layers:
        vars(layer)["forward"] = partial(_linear, layer)
    return True


@torch.inference_mode()
def _works() -> bool:
    """The operator is private to torch, and missing from some builds."""
    layer, rows = torch.nn.Linear(8, 8), torch.ones(2, 3, 8)
    try:
        return torch.allclose(_linear(layer, rows), layer(rows), atol=1e-5)
    except (AttributeError, RuntimeError):
        return False
