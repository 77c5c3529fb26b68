"""Loading the weights of any transformers model, quantised or not."""

import sys
from typing import Any

import torch
from transformers import BitsAndBytesConfig, PreTrainedConfig, PreTrainedModel, QuantoConfig
from transformers.utils.logging import disable_progress_bar

from tokenspool_shared.errors import StartError
from tokenspool_shared.settings.model import ModelSettings
from tokenspool_worker.engines.sources import Source
from tokenspool_worker.engines.transformers.loading.config import file_arguments
from tokenspool_worker.engines.transformers.loading.failures import explained
from tokenspool_worker.engines.transformers.loading.options import LoadPlan


def load_pretrained(
    auto_class: Any,
    source: Source,
    config: PreTrainedConfig,
    settings: ModelSettings,
    plan: LoadPlan,
    *,
    unused: tuple[str, ...] = (),
) -> PreTrainedModel:
    """`unused` are the prefixes of weights that the caller never runs, and that a checkpoint may therefore lack."""
    if not sys.stderr.isatty():
        disable_progress_bar()
    arguments = {"device_map": {"": plan.device}} | plan.options.for_from_pretrained()
    if quantizer := _quantizer(plan, _dtype(config, settings)):
        arguments["quantization_config"] = quantizer
    model: PreTrainedModel
    with explained(source):
        model, report = auto_class.from_pretrained(
            source.folder,
            config=config,
            dtype=settings.dtype,
            output_loading_info=True,
            **arguments,
            **file_arguments(source, settings),
        )
    # transformers would fill these with random numbers.
    if missing := sorted(key for key in report["missing_keys"] if not key.startswith(unused)):
        raise StartError(
            f"The checkpoint of {source.name!r} lacks {len(missing)} weights of a {type(model).__name__}, "
            f"such as {missing[0]}. Check that it is this kind of model, and whole."
        )
    return model.eval()


def _dtype(config: PreTrainedConfig, settings: ModelSettings) -> torch.dtype:
    dtype = (config.dtype or torch.float32) if settings.dtype == "auto" else settings.dtype
    return getattr(torch, dtype) if isinstance(dtype, str) else dtype


def _quantizer(plan: LoadPlan, dtype: torch.dtype) -> BitsAndBytesConfig | QuantoConfig | None:
    if plan.quantization is None:
        return None
    if plan.quantization.method == "quanto":
        return QuantoConfig(weights=f"int{plan.quantization.bits}")
    if plan.quantization.bits == 8:
        return BitsAndBytesConfig(load_in_8bit=True)
    return BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type=plan.options.quant_type,
        bnb_4bit_use_double_quant=plan.options.double_quant,
        bnb_4bit_compute_dtype=dtype,
    )
