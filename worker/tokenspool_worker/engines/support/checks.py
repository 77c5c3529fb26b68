"""Checks of the settings, the model and its inputs that several engines share."""

from collections.abc import Mapping
from typing import Literal

from tokenspool_shared.errors import Refusal, StartError
from tokenspool_shared.settings.model import ModelSettings
from tokenspool_worker.checkpoints.encoders import encoder_kind
from tokenspool_worker.checkpoints.sources import Source

Speculation = Literal["ngram", "draft", "off"]


def check_shared_settings(engine: str, settings: ModelSettings, fixes: Mapping[str, str]) -> None:
    """Check what all these engines check, and refuse the settings in `fixes` too."""
    refuse_settings(engine, settings, {**fixes, "kernels": "Only the transformers engine has a choice of CPU kernels."})
    choose_speculation(settings)
    gpu_index(settings)


def check_generator(source: Source) -> None:
    if source.gguf_file:
        raise StartError(f"{source.name} is a GGUF file. Use --engine llama-server.")
    if encoder_kind(source):
        raise StartError(f"{source.name} does not generate text. Use --engine transformers to embed or rerank.")


def refuse_settings(engine: str, settings: ModelSettings, fixes: Mapping[str, str]) -> None:
    """Stop the start where one of the settings named in `fixes` is not at its default."""
    for name, fix in fixes.items():
        value = getattr(settings, name)
        if value != ModelSettings.model_fields[name].default:
            raise StartError(f"The {engine} engine cannot honour --{name.replace('_', '-')} {value}. {fix}")


def choose_speculation(settings: ModelSettings) -> Speculation:
    """These libraries do not stop drafting when it costs more than it saves, so `auto` drafts only with a model."""
    if settings.speculation == "draft" and not settings.draft_model:
        raise StartError("--speculation draft needs a model to draft with. Name one with --draft-model.")
    if settings.speculation == "ngram" and settings.draft_model:
        raise StartError("--speculation ngram uses no --draft-model. Leave out one of the two.")
    if settings.speculation == "auto":
        return "draft" if settings.draft_model else "off"
    return settings.speculation


def gpu_index(settings: ModelSettings) -> int | None:
    """The N of `--device cuda:N`."""
    kind, colon, index = settings.device.partition(":")
    if kind not in ("auto", "cpu", "cuda") or (colon and (kind != "cuda" or not index.isdecimal())):
        raise StartError(f"There is no device {settings.device!r}. Use auto, cpu, cuda or cuda:N.")
    return int(index) if colon else None


def check_input_ids(index: int, token_ids: list[int], vocab_size: int) -> list[int]:
    """An embedding input's ids. Those of another tokenizer show only where one is past this vocabulary."""
    for token_id in token_ids:
        if not 0 <= token_id < vocab_size:
            message = (
                f"Input {index} has the token id {token_id}, but this model's ids are 0 to {vocab_size - 1}. "
                "Send text, or ids from this model's tokenizer. LangChain's `OpenAIEmbeddings` sends OpenAI's ids "
                "unless it has `check_embedding_ctx_length=False`."
            )
            raise Refusal("invalid_value", message, param="input")
    return token_ids
