"""The generation parameters that chat and completion bodies share."""

import secrets
from typing import Annotated, Any

from pydantic import Field

from tokenspool_api.dialects.body import Body, JobBody
from tokenspool_shared.errors import Refusal
from tokenspool_shared.requests import Sampling
from tokenspool_shared.settings.limits import LimitSettings


class StreamOptions(Body):
    include_usage: bool = False


class SamplingBody(JobBody):
    temperature: float | None = Field(None, ge=0, le=2)
    top_k: int | None = Field(None, ge=-1, lt=2**31)
    top_p: float | None = Field(None, ge=0, le=1)
    min_p: float | None = Field(None, ge=0, le=1)
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    frequency_penalty: float | None = Field(None, ge=-2, le=2)
    repetition_penalty: float | None = Field(None, gt=0, le=100)
    max_tokens: int | None = Field(None, ge=1, lt=2**31)
    ignore_eos: bool | None = None
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    n: int = Field(1, ge=1)
    stop: str | list[Annotated[str, Field(min_length=1)]] = []
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    def generation_fields(self, limits: LimitSettings, max_tokens: int | None) -> dict[str, Any]:
        stop = [self.stop] if isinstance(self.stop, str) else self.stop
        if len(stop) > limits.max_stop_strings:
            message = f"stop has {len(stop)} strings, and the limit is {limits.max_stop_strings}."
            raise Refusal("limit_exceeded", message, param="stop")
        if self.n > limits.max_choices:
            raise Refusal("limit_exceeded", f"n is {self.n}, and the limit is {limits.max_choices}.", param="n")
        given = {name: getattr(self, name, None) for name in Sampling.model_fields}
        return {
            "n": self.n,
            "stop": stop,
            "seed": secrets.randbits(53) if self.seed is None else self.seed,
            "sampling": Sampling(**given | {"max_tokens": max_tokens}),
        }
