"""Describes a loaded model, and counts the memory that its weights take."""

from collections.abc import Iterator
from typing import Any

import torch

from tokenspool_shared.models import ModelInfo
from tokenspool_shared.requests import Kind
from tokenspool_shared.settings.model import ModelSettings

# Where bitsandbytes and HQQ keep scales that are neither parameters nor buffers.
_SIDE_TABLES = ("quant_state", "absmax", "state2", "SCB", "meta")


def describe(model: Any, settings: ModelSettings, kind: Kind, context: int, fingerprint: str = "") -> ModelInfo:
    config = model.config.get_text_config()
    quantizer = getattr(model, "hf_quantizer", None)
    method = quantizer.quantization_config.quant_method if quantizer else None
    return ModelInfo(
        kind=kind,
        engine="transformers",
        fingerprint=fingerprint,
        context=context,
        vocab_size=config.vocab_size,
        architecture=type(model).__name__,
        parameters=model.num_parameters(),
        layers=getattr(config, "num_hidden_layers", None),
        hidden_size=getattr(config, "hidden_size", None),
        dtype=str(model.dtype).removeprefix("torch."),
        quantization=settings.quantize or getattr(method, "value", method),
        device=",".join(sorted({str(parameter.device) for parameter in model.parameters()})),
        weights_bytes=weights_bytes(model),
    )


def weights_bytes(model: torch.nn.Module) -> int:
    """Packed weights count as packed, with their scales, and tied ones count once."""
    roots = [*model.parameters(), *model.buffers(), *model.modules()]
    sizes = {(tensor.device, tensor.data_ptr()): tensor.nbytes for root in roots for tensor in _stored_tensors(root)}
    return sum(sizes.values())


def _stored_tensors(value: Any) -> Iterator[torch.Tensor]:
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
            yield from _stored_tensors(entry)
