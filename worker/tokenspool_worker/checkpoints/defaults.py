"""Reads the sampling values that a checkpoint's authors recommend."""

import logging
from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError

from tokenspool_shared.requests import Sampling
from tokenspool_worker.checkpoints.files import read_json_object
from tokenspool_worker.checkpoints.sources import Source

log = logging.getLogger(__name__)

# Each field of `Sampling` with its key. These are the keys that vLLM reads, so `do_sample` is not among them.
_CONFIG_KEYS = {
    "temperature": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "presence_penalty": "presence_penalty",
    "frequency_penalty": "frequency_penalty",
    "repetition_penalty": "repetition_penalty",
    "max_tokens": "max_new_tokens",
}
_GGUF_KEYS = {
    "temperature": "general.sampling.temp",
    "top_k": "general.sampling.top_k",
    "top_p": "general.sampling.top_p",
    "min_p": "general.sampling.min_p",
    "repetition_penalty": "general.sampling.penalty_repeat",
}
# vLLM takes no more, and a job may fail over to it from any engine.
_HIGHEST_TEMPERATURE = 2


def read_defaults(source: Source) -> Sampling:
    """A folder of GGUF files may hold several models, so such a file has only the values in its own metadata."""
    if source.gguf_file:
        from gguf import GGUFReader

        return gguf_defaults(GGUFReader(source.gguf_file))
    return _sensible(read_json_object(source.folder / "generation_config.json"), _CONFIG_KEYS)


def gguf_defaults(reader: Any) -> Sampling:
    stored = {key: field.contents() for key in _GGUF_KEYS.values() if (field := reader.get_field(key))}
    # As a float32, 0.6 reads 0.6000000238.
    rounded = {key: round(value, 6) if isinstance(value, float) else value for key, value in stored.items()}
    return _sensible(rounded, _GGUF_KEYS)


def _sensible(stored: Mapping[str, Any], keys: Mapping[str, str]) -> Sampling:
    values = {}
    for name, key in keys.items():
        if stored.get(key) is None:
            continue
        if _is_sensible(name, stored[key]):
            values[name] = stored[key]
        else:
            log.warning("The checkpoint's %s of %.40r is no usable value, so it is not a default.", key, stored[key])
    return Sampling.model_validate(values)


def _is_sensible(name: str, value: Any) -> bool:
    try:
        sampling = Sampling.model_validate({name: value})
    except ValidationError:
        return False
    in_range = sampling.max_tokens != 0 and (sampling.temperature or 0) <= _HIGHEST_TEMPERATURE
    return in_range and type(value) in (int, float)
