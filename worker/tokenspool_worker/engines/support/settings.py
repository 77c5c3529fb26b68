"""Checks of the settings for the engines that are built on another server or its library."""

from collections.abc import Mapping
from typing import Literal

from tokenspool_shared.errors import StartError
from tokenspool_shared.settings.model import ModelSettings

Speculation = Literal["ngram", "draft", "off"]


def refuse_settings(engine: str, settings: ModelSettings, mends: Mapping[str, str]) -> None:
    """Stop the start where one of the settings named in `mends` is not at its default."""
    for name, mend in mends.items():
        value = getattr(settings, name)
        if value != ModelSettings.model_fields[name].default:
            raise StartError(f"The {engine} engine cannot honour --{name.replace('_', '-')} {value}. {mend}")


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
