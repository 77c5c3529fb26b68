"""Linear layers with float16 weights and float32 maths, by torch's FBGEMM operator (x86 only)."""

import warnings
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from tokenspool_worker.engines.support.devices import discard
from tokenspool_worker.engines.transformers.runners.runner import Unsuitable


class HalfLinear(torch.nn.Module):
    def __init__(self, weight: torch.Tensor, bias: torch.Tensor | None) -> None:
        super().__init__()
        with warnings.catch_warnings(action="ignore"):
            self._packed = torch.ops.quantized.linear_prepack_fp16(
                weight.float().contiguous(), None if bias is None else bias.float()
            )

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        outputs: torch.Tensor = torch.ops.quantized.linear_dynamic_fp16(inputs, self._packed)
        return outputs


def check_fbgemm(model: Any) -> None:
    try:
        HalfLinear(torch.eye(4), None)(torch.ones(1, 4))
    except (RuntimeError, AttributeError) as error:
        raise Unsuitable("this build of torch has no FBGEMM") from error
    weights = [module.weight for module in model.modules() if type(module) in (torch.nn.Linear, Conv1D)]
    if any(max(-weight.min(), weight.max()) > torch.finfo(torch.float16).max for weight in weights):
        raise Unsuitable("some weights are past float16's range")
    narrow = {id(weight) for weight in [*weights, *_embeddings(model)]}
    if sum(each.numel() for each in model.parameters() if id(each) not in narrow) > model.num_parameters() / 10:
        raise Unsuitable("many of its weights are outside linear layers, and would double in size")


def use_fbgemm(model: Any) -> None:
    """Convert a model in place, freeing each weight as it is packed."""
    tables = {id(weight) for weight in _embeddings(model)}
    for name in [name for name, module in model.named_modules() if type(module) in (torch.nn.Linear, Conv1D)]:
        layer = model.get_submodule(name)
        weight = layer.weight.data.T if isinstance(layer, Conv1D) else layer.weight.data
        model.set_submodule(name, HalfLinear(weight, None if layer.bias is None else layer.bias.data))
        if id(layer.weight) not in tables:
            discard(layer.weight)
    # Copies, since one tensor left over would keep the whole checkpoint mapped.
    for parameter in model.parameters():
        parameter.data = parameter.data.to(parameter.dtype if id(parameter) in tables else torch.float32, copy=True)
    for module in model.modules():
        if isinstance(module, torch.nn.Embedding):
            module.register_forward_hook(lambda _module, _inputs, output: output.float())


def _embeddings(model: Any) -> list[torch.Tensor]:
    return [module.weight for module in model.modules() if isinstance(module, torch.nn.Embedding)]
