"""Loading a model that generates text."""

from transformers import AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from tokenspool_shared.errors import StartError
from tokenspool_shared.settings.model import ModelSettings
from tokenspool_worker.checkpoints.sources import Source
from tokenspool_worker.engines.transformers.loading.config import check_checkpoint, read_config
from tokenspool_worker.engines.transformers.loading.options import LoadPlan, plan_load
from tokenspool_worker.engines.transformers.loading.pretrained import load_pretrained


def check_options(settings: ModelSettings) -> None:
    """Raise `StartError` for all that is wrong whatever the model."""
    plan_load(settings)


def check_model(source: Source, settings: ModelSettings) -> PreTrainedConfig | None:
    """Raise `StartError` for all that shows without the weights. The config is None for a GGUF file, which holds it."""
    plan = plan_load(settings)
    if source.gguf_file:
        check_checkpoint(source, settings, plan)
        return None
    return _causal_config(source, settings, plan)


def load_causal_lm(source: Source, settings: ModelSettings) -> PreTrainedModel:
    plan = plan_load(settings)
    return load_pretrained(AutoModelForCausalLM, source, _causal_config(source, settings, plan), settings, plan)


def _causal_config(source: Source, settings: ModelSettings, plan: LoadPlan) -> PreTrainedConfig:
    config = read_config(source, settings, plan)
    own_code = "AutoModelForCausalLM" in getattr(config, "auto_map", {})
    if config.is_encoder_decoder or not (own_code or config.model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES):
        raise StartError(
            f"The model {source.name!r} is a {config.model_type} model, which cannot continue a text. "
            "Choose a decoder-only language model, an embedding model or a reranker."
        )
    return config
