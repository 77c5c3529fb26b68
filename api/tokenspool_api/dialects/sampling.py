"""The generation parameters that chat, completion and response bodies share."""

import secrets
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BeforeValidator, Field

from tokenspool_api.dialects.formats import Format, Schema, StructuredOutputs, enforceable, grammars_among, only_grammar
from tokenspool_api.http.bodies import Body, Items, Unsupported, check_limit, later_field
from tokenspool_api.jobs.dialect import JobBody
from tokenspool_shared.errors import Refusal
from tokenspool_shared.requests import NEUTRAL_ENGINE_SAMPLING, GenerateRequest, Grammar, Sampling, check_conflicts
from tokenspool_shared.settings.limits import LimitSettings

_MOST_TOKENS = 2**31 - 1


def _within_range(limit: Any) -> Any:
    """A limit on output is a ceiling, so none is too high. -1 is no limit, as in llama.cpp and Ollama."""
    return _MOST_TOKENS if type(limit) in (int, float) and (limit == -1 or limit > _MOST_TOKENS) else limit


TokenLimit = Annotated[int, Field(ge=1), BeforeValidator(_within_range)]
# For a route on which 0 has a meaning.
TokenLimitOrZero = Annotated[int, Field(ge=0), BeforeValidator(_within_range)]
Count = Annotated[int, Field(ge=1, lt=2**31)]
Alternatives = Annotated[int, Field(ge=0, le=20)]
Seed = Annotated[int, Field(ge=-(2**63), lt=2**64)]
StopStrings = Items[Annotated[str, Field(min_length=1)]]

_SAMPLING_FIELDS = frozenset(Sampling.model_fields) - {"max_tokens", "logit_bias"}
_PRIORITY_BY_TIER = {"flex": "batch", "priority": "high", "fast": "high", "ultrafast": "high"}
# Parameters that other servers know, that are not honoured here, and without which the answer would be wrong.
REFUSED_IN_SAMPLING: Unsupported = {
    # OpenAI
    "moderation": (),
    # vLLM
    "allowed_token_ids": (),
    "bad_words": ([],),
    "guided_grammar": (),
    "include_stop_str_in_output": (False,),
    "logits_processors": ([],),
    "prompt_embeds": (),
    "prompt_logprobs": (),
    "return_token_ids": (False,),
    "return_tokens_as_token_ids": (False,),
    "skip_special_tokens": (True,),
    "structural_tag": (),
    "use_beam_search": (False,),
    # llama.cpp
    "grammar": ("",),
    "lora": ([],),
    "samplers": (),
}


def token_limit_names(own: str) -> AliasChoices:
    """OpenAI's names for the limit on output, with a route's own first. Ignoring one would lift the limit."""
    return AliasChoices(*dict.fromkeys((own, "max_tokens", "max_completion_tokens", "max_output_tokens")))


def seed_or_random(seed: int | None) -> int:
    """The seed, or a random one that stays exact in JavaScript."""
    return secrets.randbits(53) if seed is None else seed


class StreamOptions(Body):
    include_usage: bool = False
    continuous_usage_stats: bool = later_field(False, description="With `include_usage`, usage comes in every chunk.")


class Truncate(Body):
    keep: int = Field(0, ge=0, lt=2**31, description="How many of the prompt's first tokens to keep, beside its end.")


class SamplingBody(JobBody):
    temperature: float | None = Field(None, ge=0, le=2)
    top_k: int | None = Field(None, ge=-1, lt=2**31, description="0 or -1 for off.")
    top_p: float | None = Field(None, ge=0, le=1)
    min_p: float | None = Field(None, ge=0, le=1)
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    frequency_penalty: float | None = Field(None, ge=-2, le=2)
    repetition_penalty: float | None = Field(
        None, gt=0, le=100, validation_alias=AliasChoices("repetition_penalty", "repeat_penalty")
    )
    logit_bias: dict[str, Annotated[float, Field(ge=-100, le=100)]] | None = Field(None, description="By token id.")
    engine_sampling: dict[str, float] | None = Field(
        None, description=f"These may also stand at the top level: {', '.join(NEUTRAL_ENGINE_SAMPLING)}."
    )
    ignore_eos: bool | None = None
    seed: Seed | None = None
    n: Count = 1
    best_of: Count | None = None
    stop: str | StopStrings | None = None
    stop_token_ids: Items[Annotated[int, Field(ge=0, lt=2**31)]] = later_field([], max_length=1024)
    min_tokens: int = later_field(0, ge=0, lt=2**31, description="No end token or stop comes before so many tokens.")
    cache_salt: str | None = later_field(None, max_length=1024, description="Keeps cached prefixes apart.")
    truncate: Truncate | None = Field(None, description="Fit a long prompt by cutting its middle.")
    truncate_prompt_tokens: Count | Literal[-1] | None = Field(None, description="Keep only the last so many tokens.")
    response_format: Format | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: Schema | str | None = Field(None, validation_alias=AliasChoices("guided_json", "json_schema"))
    guided_regex: str | None = Field(None, validation_alias=AliasChoices("guided_regex", "regex"))
    guided_choice: Items[str] | None = Field(None, validation_alias=AliasChoices("guided_choice", "choice"))
    service_tier: Literal["auto", "default", "scale", "flex", "priority", "fast", "ultrafast"] | None = Field(
        None, description="`flex` is the priority `batch`; `priority`, `fast` and `ultrafast` are `high`."
    )
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    @classmethod
    def normalize(cls, fields: dict[str, Any]) -> dict[str, Any]:
        if names := fields.keys() & NEUTRAL_ENGINE_SAMPLING.keys():
            nested = fields.get("engine_sampling", {})
            if isinstance(nested, dict):
                fields["engine_sampling"] = nested | {name: fields[name] for name in names}
        if isinstance(tier := fields.get("service_tier"), str) and tier in _PRIORITY_BY_TIER:
            fields.setdefault("priority", _PRIORITY_BY_TIER[tier])
        return fields

    def grammars(self) -> dict[str, Grammar]:
        """Each grammar that the body asks for, by the name of its parameter."""
        found = grammars_among("guided_", json=self.guided_json, regex=self.guided_regex, choice=self.guided_choice)
        if self.response_format and (grammar := self.response_format.grammar("response_format")):
            found["response_format"] = grammar
        return found | self.structured_outputs.grammars() if self.structured_outputs else found

    async def generation(self, limits: LimitSettings, max_tokens: int | None, **fields: Any) -> GenerateRequest:
        """The request, with `fields` for what only this dialect knows."""
        stop = [self.stop] if self.stop and isinstance(self.stop, str) else self.stop or []
        check_limit("stop", len(stop), limits.max_stop_strings, "strings")
        check_limit("n", self.n, limits.max_choices, "choices")
        if self.best_of:
            check_limit("best_of", self.best_of, limits.max_choices, "choices")
            if self.stream and self.best_of > self.n:
                message = "`best_of` above `n` cannot be streamed, since the best are known only at the end."
                raise Refusal("unsupported_parameter", message, param="best_of")
        given = {name: getattr(self, name) for name in _SAMPLING_FIELDS & self.model_fields_set}
        fits_itself = self.truncate_prompt_tokens == -1
        asked, options = only_grammar(self.grammars()), self.stream_options
        grammar, unenforced = await enforceable(*asked) if asked else (None, frozenset())
        request = GenerateRequest(
            n=self.n,
            best_of=self.best_of,
            stop=stop,
            stop_token_ids=self.stop_token_ids,
            min_tokens=self.min_tokens,
            cache_salt=self.cache_salt,
            seed=seed_or_random(self.seed),
            sampling=Sampling(max_tokens=max_tokens, logit_bias=self._logit_bias(), **given),
            grammar=grammar,
            unenforced=unenforced,
            running_usage=self.stream and options.include_usage and options.continuous_usage_stats,
            truncate_keep=self.truncate.keep if self.truncate else 0 if fits_itself else None,
            prompt_limit=None if fits_itself else self.truncate_prompt_tokens,
            **fields,
        )
        check_conflicts(request)
        return request

    def _logit_bias(self) -> dict[int, float] | None:
        if self.logit_bias is None:
            return None
        if not all(token.isascii() and token.isdecimal() and len(token) < 10 for token in self.logit_bias):
            raise Refusal("invalid_value", "The keys of `logit_bias` must be token ids.", param="logit_bias")
        return {int(token): bias for token, bias in self.logit_bias.items()}
