"""Our own folder format, for quanto and HQQ models, which transformers cannot save.

The weights are the model's state dict in a file that transformers does not look for, so that another program fails
to load the folder rather than inventing the layers that it cannot read.
"""

from pathlib import Path
from typing import Any, Literal

import torch
from accelerate import init_empty_weights
from pydantic import ValidationError
from safetensors.torch import load_file, save_file
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin, QuantizationMethod

from tokenspool_shared.errors import StartError
from tokenspool_shared.frozen import Frozen
from tokenspool_shared.settings.model import ModelSettings
from tokenspool_worker.checkpoints.sources import Source
from tokenspool_worker.engines.transformers.loading.options import LoadPlan, Quantization

CONFIG_KEY = "tokenspool_quantization"
CONSTRUCTOR_OPTIONS = ("attn_implementation", "experts_implementation")
_WEIGHTS = "quantized.safetensors"


class Packing(Frozen):
    """The value of `CONFIG_KEY` in config.json."""

    format: Literal[1] = 1
    method: Literal["quanto", "hqq"]
    bits: int


class _PackedQuantizer(HfQuantizer):
    """Marks a model as quantised in the way that transformers does, for all who ask it."""

    @property
    def is_trainable(self) -> bool:
        return False

    def is_serializable(self) -> bool:
        return False


def read_packing(stored: Any, source: Source) -> Packing:
    try:
        return Packing.model_validate(stored)
    except ValidationError:
        raise StartError(
            f"The model {source.name!r} was quantised in a format that this release does not know ({stored}). "
            "Upgrade Tokenspool, or quantise the model again."
        ) from None


def packed_quantization(config: PreTrainedConfig) -> Quantization | None:
    stored = getattr(config, CONFIG_KEY, None)
    return Quantization(stored["method"], stored["bits"]) if stored else None


def save_packed(model: PreTrainedModel, quantization: Quantization, folder: Path) -> None:
    tied = set(model.get_expanded_tied_weights_keys(all_submodels=True))
    tensors = {
        name: tensor.detach().cpu().contiguous() for name, tensor in model.state_dict().items() if name not in tied
    }
    save_file(tensors, folder / _WEIGHTS)
    values = {key: value for key, value in model.config.to_diff_dict().items() if key != "quantization_config"}
    config = type(model.config).from_dict(values)
    config.update({CONFIG_KEY: Packing(method=quantization.method, bits=quantization.bits).model_dump()})
    config.save_pretrained(folder)


def load_packed(
    auto_class: Any, source: Source, config: PreTrainedConfig, settings: ModelSettings, plan: LoadPlan
) -> PreTrainedModel:
    device, options = plan.device, plan.options.model_dump(include=set(CONSTRUCTOR_OPTIONS), exclude_none=True)
    packing = read_packing(getattr(config, CONFIG_KEY), source)
    tensors = load_file(source.folder / _WEIGHTS, device=str(device))
    with init_empty_weights(include_buffers=False):
        model: PreTrainedModel = auto_class.from_config(config, trust_remote_code=settings.trust_remote_code, **options)
    for name, layer in list(model.named_modules()):
        if isinstance(layer, torch.nn.Linear) and (f"{name}.W_q" in tensors or f"{name}.weight._scale" in tensors):
            model.set_submodule(name, _empty_layer(layer, packing, device))
    model.load_state_dict(tensors, strict=False, assign=True)
    model.tie_weights()
    if absent := [name for name, parameter in model.named_parameters() if parameter.is_meta]:
        raise StartError(f"The checkpoint of {source.name!r} lacks {absent[0]}. Quantise the model again.")
    torch.nn.Module.to(model, device)
    vars(model)["hf_quantizer"] = _PackedQuantizer(QuantizationConfigMixin(QuantizationMethod(packing.method)))
    return model


def _empty_layer(linear: torch.nn.Linear, packing: Packing, device: torch.device) -> torch.nn.Module:
    if packing.method == "hqq":
        from tokenspool_worker.engines.transformers.loading.hqq_layers import empty_hqq_layer

        return empty_hqq_layer(linear.weight.dtype, device)
    from tokenspool_worker.engines.transformers.loading.quanto_layers import empty_quanto_layer

    return empty_quanto_layer(linear, packing.bits)
