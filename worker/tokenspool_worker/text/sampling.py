"""From a request's sampling options and a model's defaults to what an engine is given."""

import logging
import math
from dataclasses import replace

from tokenspool_shared.errors import Refusal
from tokenspool_shared.models import ModelInfo
from tokenspool_shared.requests import NEUTRAL_ENGINE_SAMPLING, Sampling
from tokenspool_shared.settings.model import ModelSettings
from tokenspool_worker.engines.interface import LoadedGenerator, SamplingParams, SequenceRequest

log = logging.getLogger(__name__)


def with_usable_defaults(model: LoadedGenerator, settings: ModelSettings) -> LoadedGenerator:
    """The model with only those of its checkpoint's defaults that are wanted, and that can make no job fail."""
    offered = model.info.sampling_defaults.model_dump(exclude_none=True) if settings.checkpoint_defaults else {}
    usable = {}
    for name, value in offered.items():
        if obstacle := _obstacle(Sampling.model_validate({name: value}), model):
            log.warning("The checkpoint's %s of %s is not a default. %s", name, value, obstacle)
        else:
            usable[name] = value
    if usable:
        listed = ", ".join(f"{name}={value}" for name, value in usable.items())
        log.info("Sampling defaults from the checkpoint: %s. --no-checkpoint-defaults turns them off.", listed)
    return replace(model, info=model.info.model_copy(update={"sampling_defaults": Sampling.model_validate(usable)}))


def _obstacle(default: Sampling, model: LoadedGenerator) -> str | None:
    info = model.info
    if (default.presence_penalty or default.frequency_penalty) and "resume_penalties" not in info.capabilities:
        return f"The {info.engine} engine could not continue a job with it after a failover."
    try:
        params = engine_params(resolve_sampling(default, Sampling(), info), seed=0)
        model.engine.prepare(SequenceRequest("default", prompt_ids=[0], max_tokens=1, sampling=params))
    except Refusal as refusal:
        return refusal.problem.message
    return None


def job_defaults(info: ModelInfo, stored: Sampling, first: Sampling | None) -> Sampling:
    """What a job takes where its request is silent.

    `first` is what an earlier attempt resolved to. It replaces both, so a value that it left neutral stays neutral.
    """
    if first is None:
        return info.defaults_under(stored)
    return first if "min_p" in info.capabilities else first.model_copy(update={"min_p": None})


def resolve_sampling(asked: Sampling, defaults: Sampling, info: ModelInfo) -> Sampling:
    """The request's options over the defaults, or a refusal of one that the engine cannot honour."""
    chosen = defaults.model_dump(exclude_none=True) | asked.model_dump(exclude_none=True)
    options = (defaults.engine_sampling or {}) | (asked.engine_sampling or {})
    chosen["engine_sampling"] = {
        name: value
        for name, value in options.items()
        if name in info.engine_sampling or value != NEUTRAL_ENGINE_SAMPLING.get(name)
    } or None
    sampling = Sampling.model_validate(chosen)
    if sampling.min_p:
        require_capability(info, "min_p", "min_p")
    if sampling.logit_bias:
        require_capability(info, "logit_bias", "logit_bias")
        check_token_ids(list(sampling.logit_bias), info, "logit_bias")
        _check_finite("logit_bias", *sampling.logit_bias.values())
    for name, value in (sampling.engine_sampling or {}).items():
        if name not in info.engine_sampling:
            raise _unsupported(info, name)
        _check_finite(name, value)
    return sampling


def engine_params(sampling: Sampling, seed: int) -> SamplingParams:
    given = sampling.model_dump(exclude_none=True, exclude={"max_tokens", "ignore_eos", "top_k"})
    return SamplingParams(seed=seed, top_k=max(sampling.top_k or 0, 0), **given)


def require_capability(info: ModelInfo, capability: str, param: str) -> None:
    if capability not in info.capabilities:
        raise _unsupported(info, param)


def check_token_ids(token_ids: list[int], info: ModelInfo, param: str) -> None:
    for token_id in (min(token_ids, default=0), max(token_ids, default=0)):
        if not 0 <= token_id < info.vocab_size:
            message = f"`{param}` has the token id {token_id}, but this model's ids are 0 to {info.vocab_size - 1}."
            raise Refusal("invalid_value", message, param=param)


def _check_finite(param: str, *values: float) -> None:
    if not all(map(math.isfinite, values)):
        raise Refusal("invalid_value", f"`{param}` takes only finite numbers.", param=param)


def _unsupported(info: ModelInfo, param: str) -> Refusal:
    message = f"This model runs on the {info.engine} engine, which cannot honour `{param}` as given. Leave it out."
    return Refusal("unsupported_parameter", message, param=param)
