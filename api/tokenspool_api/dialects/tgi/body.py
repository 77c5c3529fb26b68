"""The body of Text Generation Inference's routes."""

from typing import Any

from pydantic import AliasChoices, Field

from tokenspool_api.dialects.formats import Format, enforceable
from tokenspool_api.dialects.sampling import Alternatives, Count, Seed, StopStrings, TokenLimit, seed_or_random
from tokenspool_api.http.bodies import Body, check_limit
from tokenspool_api.jobs.dialect import JobBody
from tokenspool_shared.errors import Refusal
from tokenspool_shared.requests import GenerateRequest, Sampling
from tokenspool_shared.settings.limits import LimitSettings


class TgiParameters(Body):
    path = "parameters."
    refused = {"adapter_id": (), "watermark": (False,)}

    do_sample: bool = False
    temperature: float | None = Field(None, ge=0, le=100)
    top_k: int | None = Field(None, ge=-1, lt=2**31)
    top_p: float | None = Field(None, ge=0, le=1)
    typical_p: float | None = Field(None, gt=0, le=1)
    repetition_penalty: float | None = Field(None, gt=0, le=100)
    frequency_penalty: float | None = Field(None, ge=-2, le=2)
    max_new_tokens: TokenLimit | None = Field(None, description="Without it, the answer may fill the context.")
    seed: Seed | None = None
    stop: StopStrings = Field([], validation_alias=AliasChoices("stop", "stop_sequences"))
    truncate: Count | None = Field(None, description="Keep only the last so many tokens of the prompt.")
    best_of: Count = 1
    grammar: Format | None = None
    return_full_text: bool = False
    details: bool = False
    decoder_input_details: bool = False
    top_n_tokens: Alternatives = 0

    @property
    def samples(self) -> bool:
        """As in TGI, any option that reshapes the distribution turns sampling on."""
        reshapes = {self.temperature, self.top_p, self.typical_p} - {None, 1} or (self.top_k or 0) > 0
        return self.temperature != 0 and bool(self.do_sample or reshapes)

    @property
    def detailed(self) -> bool:
        return self.details or self.decoder_input_details

    def sampling(self) -> Sampling:
        return Sampling(
            temperature=self.temperature if self.samples else 0,
            top_k=self.top_k,
            top_p=self.top_p,
            repetition_penalty=self.repetition_penalty,
            frequency_penalty=self.frequency_penalty,
            max_tokens=self.max_new_tokens,
            engine_sampling=None if self.typical_p is None else {"typical_p": self.typical_p},
        )


class TgiBody(JobBody):
    dialect = "tgi"

    inputs: str = Field(min_length=1)
    parameters: TgiParameters = TgiParameters()
    stream: bool = Field(False, description="Read by `POST /` only.")

    async def to_request(self, limits: LimitSettings) -> GenerateRequest:
        given = self.parameters
        check_limit("parameters.stop", len(given.stop), limits.max_stop_strings, "strings")
        check_limit("parameters.best_of", given.best_of, limits.max_choices, "choices")
        if given.best_of > 1 and not given.samples:
            raise Refusal("invalid_value", "`best_of` needs `do_sample` to be true.", param="parameters.best_of")
        if self.stream and (given.best_of > 1 or given.decoder_input_details):
            name = "best_of" if given.best_of > 1 else "decoder_input_details"
            raise Refusal("unsupported_parameter", f"`{name}` cannot be streamed.", param=f"parameters.{name}")
        asked = given.grammar.grammar("parameters.grammar") if given.grammar else None
        grammar, unenforced = await enforceable(asked, "parameters.grammar") if asked else (None, frozenset())
        names_tokens = self.stream or given.detailed or given.best_of > 1
        return GenerateRequest(
            prompts=[self.inputs],
            n=given.best_of,
            seed=seed_or_random(given.seed),
            sampling=given.sampling(),
            stop=given.stop,
            echo=given.decoder_input_details,
            logprobs=given.top_n_tokens if names_tokens else None,
            grammar=grammar,
            unenforced=unenforced,
            prompt_limit=given.truncate,
        )

    def options(self) -> dict[str, Any]:
        given = self.parameters
        return {
            "prefix": self.inputs if given.return_full_text else "",
            "details": given.detailed,
            "sampled": given.samples,
        }
