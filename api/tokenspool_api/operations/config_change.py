"""A checked change to a model's stored config."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import orjson
from pydantic import BaseModel, ValidationError, create_model

from tokenspool_api.http.bodies import check_names
from tokenspool_api.http.errors import invalid
from tokenspool_shared.errors import Refusal
from tokenspool_shared.models import LIVE_OPTIONS, ModelConfig, ModelInfo
from tokenspool_shared.requests import Sampling
from tokenspool_shared.settings.worker import WorkerSettings

_LOAD_FIELDS: dict[str, Any] = {
    name: (field.annotation, field) for name, field in WorkerSettings.model_fields.items() if name in LIVE_OPTIONS
}
_LoadOptions = create_model("LoadOptions", **_LOAD_FIELDS)
_Defaults = create_model("Defaults", __base__=Sampling, truncate=(bool | None, None))
_SECTIONS: dict[str, type[BaseModel]] = {"defaults": _Defaults, "load": _LoadOptions}
_LONGEST_TEXT = 500


def _invalid(param: str, reason: str) -> Refusal:
    return Refusal("invalid_value", f"{param}: {reason}", param=param)


def _refuse_flags(names: Mapping[str, Any]) -> None:
    for name in names:
        if name in WorkerSettings.model_fields and name not in LIVE_OPTIONS:
            raise _invalid(name, "this can never be set over HTTP. Give it to the worker as a flag.")


def _checked(section: str, given: object) -> dict[str, Any]:
    """The values in their stored form. None stays, and stands for a removal."""
    if not isinstance(given, dict):
        raise _invalid(section, "give an object.")
    _refuse_flags(given)
    check_names(given, _SECTIONS[section].model_fields, f"{section}.")
    values = {name: value for name, value in given.items() if value is not None}
    try:
        parsed = _SECTIONS[section].model_validate_json(orjson.dumps(values), strict=True)
    except ValidationError as error:
        raise invalid([each | {"loc": (section, *each["loc"])} for each in error.errors()]) from None
    for name, value in values.items():
        if isinstance(value, str) and not (value.strip() and value.isprintable() and len(value) <= _LONGEST_TEXT):
            raise _invalid(f"{section}.{name}", f"give 1 to {_LONGEST_TEXT} printable characters, or null.")
    return given | parsed.model_dump(include=set(values))


def _merged(stored: Mapping[str, Any], change: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in {**stored, **change}.items() if value is not None}


@dataclass(frozen=True, slots=True)
class ConfigChange:
    defaults: Mapping[str, Any]
    load: Mapping[str, Any]

    @classmethod
    def parse(cls, body: Mapping[str, Any]) -> "ConfigChange":
        """No name is in both sections, so a field may also stand alone, outside of its section."""
        _refuse_flags(body)
        check_names(body, {*_SECTIONS, *_Defaults.model_fields, *LIVE_OPTIONS})
        sections = {}
        for section, model in _SECTIONS.items():
            alone = {name: value for name, value in body.items() if name in model.model_fields}
            nested = body.get(section, {})
            cleared = dict.fromkeys(model.model_fields) if nested is None else _checked(section, nested)
            sections[section] = cleared | _checked(section, alone)
        return cls(**sections)

    def check_against(self, info: ModelInfo | None) -> None:
        """A default that the engine cannot honour would fail every job of the model."""
        if self.defaults.get("max_tokens") == 0:
            raise _invalid("defaults.max_tokens", "give 1 or more.")
        if info is None:
            return
        if self.defaults.get("truncate") and info.kind != "embed":
            raise _invalid("defaults.truncate", "it is for the inputs of an embedding model, and this is none.")
        asked = {name for name in ("min_p", "logit_bias") if self.defaults.get(name)} - info.capabilities
        if unable := asked | set(self.defaults.get("engine_sampling") or ()) - info.engine_sampling:
            raise _invalid("defaults", f"the {info.engine} engine cannot honour {min(unable)[:80]!r}.")
        if not all(0 <= token < info.vocab_size for token in self.defaults.get("logit_bias") or ()):
            raise _invalid("defaults.logit_bias", f"this model's token ids are 0 to {info.vocab_size - 1}.")

    def applied_to(self, config: ModelConfig | None) -> ModelConfig:
        config = config or ModelConfig()
        defaults, load = _merged(config.all_defaults(), self.defaults), _merged(config.load, self.load)
        return ModelConfig(defaults=Sampling(**defaults), truncate=defaults.get("truncate"), load=load)
