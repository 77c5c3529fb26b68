"""What a loaded model says about itself."""

from typing import Any, Literal

from tokenspool_shared.models import ModelInfo
from tokenspool_shared.settings.model import ModelSettings
from tokenspool_worker.engines.transformers.loading.footprint import weights_bytes


def describe(
    model: Any,
    settings: ModelSettings,
    kind: Literal["generate", "embed", "rerank"],
    context: int,
    fingerprint: str = "",
) -> ModelInfo:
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
