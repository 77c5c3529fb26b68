"""The checks of settings and requests that the engines built on other servers' libraries have alike."""

import hashlib
from collections.abc import Mapping
from dataclasses import replace
from typing import Literal

from tokenspool_shared.errors import Refusal, StartError
from tokenspool_shared.models import ModelInfo
from tokenspool_shared.settings.model import ModelSettings
from tokenspool_worker.engines.interface import SequenceRequest
from tokenspool_worker.engines.transformers.request_check import check_request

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


def fitted(request: SequenceRequest, info: ModelInfo) -> SequenceRequest:
    """The request, cut to the context. Refuses what would fail in the library, perhaps with the whole batch."""
    for name in request.sampling.engine_sampling.keys() - info.engine_sampling:
        known = ", ".join(sorted(info.engine_sampling)) or "none"
        message = f"The {info.engine} engine has no sampling option `{name}`. Its own options are: {known}."
        raise Refusal("unsupported_parameter", message, param=name)
    if request.prompt_logprobs and "prompt_logprobs" not in info.capabilities:
        message = f"The {info.engine} engine cannot score a prompt's tokens. Leave out `echo` or `logprobs`."
        raise Refusal("unsupported_parameter", message, param="echo")
    plain = replace(request, sampling=replace(request.sampling, engine_sampling={}))
    check_request(plain, context=info.context, vocab_size=info.vocab_size)
    return replace(request, max_tokens=min(request.max_tokens, info.context - len(request.prompt_ids)))


def finish_on_arrival(request: SequenceRequest) -> Literal["stop", "length"] | None:
    """How a sequence ends if nothing is left to do, as when its worker died just after its last token."""
    if not request.output_ids and request.prompt_logprobs:
        return None
    if len(request.output_ids) > request.grammar_from and is_end(request, request.output_ids[-1]):
        return "stop"
    return "length" if len(request.output_ids) >= request.max_tokens else None


def is_end(request: SequenceRequest, token: int) -> bool:
    # Nothing can follow a finished grammar, whatever `ignore_eos` says.
    return token in request.end_ids and (request.grammar is not None or not request.ignore_eos)


def derive_seed(*parts: int) -> int:
    """31 bits that depend on every part. Each library reserves some larger or negative seed to mean "random"."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=4).digest()) >> 1
