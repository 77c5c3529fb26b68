"""The body of OpenAI's completions."""

from typing import Any

from pydantic import AliasChoices, Field

from tokenspool_api.dialects.body import check_limit
from tokenspool_api.dialects.prompts import Prompts, as_list
from tokenspool_api.dialects.refused import REFUSED_IN_COMPLETION
from tokenspool_api.dialects.sampling import Alternatives, SamplingBody
from tokenspool_shared.errors import Refusal
from tokenspool_shared.requests import GenerateRequest
from tokenspool_shared.settings.limits import LimitSettings

_MAX_TOKENS = AliasChoices("max_tokens", "max_completion_tokens")


class PromptBody(SamplingBody):
    """A job with a plain prompt, which runs to its end unless `max_tokens` says otherwise."""

    dialect = "completion"
    refused = REFUSED_IN_COMPLETION

    prompt: Prompts
    suffix: str | None = Field(None, description="Text that follows the answer, for a model with infill tokens.")
    max_tokens: int | None = Field(None, ge=0, lt=2**31, validation_alias=_MAX_TOKENS)
    echo: bool = False
    logprobs: Alternatives | None = Field(None, description="How many alternatives go with each token.")

    async def to_request(self, limits: LimitSettings) -> GenerateRequest:
        if self.max_tokens == 0 and not self.echo:
            raise Refusal("invalid_value", "`max_tokens` may be 0 only with `echo`.", param="max_tokens")
        prompts = as_list(self.prompt, "prompt")
        request = await self.generation(
            limits, self.max_tokens, prompts=prompts, suffix=self.suffix, echo=self.echo, logprobs=self.logprobs
        )
        check_limit("prompt", len(prompts) * (self.best_of or self.n), limits.max_inputs, "sequences")
        return request

    def options(self) -> dict[str, Any]:
        return {"echo": True} if self.echo else {}


class CompletionBody(PromptBody):
    """As at OpenAI, a completion is 16 tokens long by default."""

    max_tokens: int = Field(16, ge=0, lt=2**31, validation_alias=_MAX_TOKENS)
