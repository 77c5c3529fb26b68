"""What a completed job produced, in no protocol's form."""

from typing import Literal

from pydantic import Field

from tokenspool_shared.frozen import Frozen

# "stop" is an end token, and "stop_string" one of the request's stop strings.
FinishReason = Literal["stop", "stop_string", "length", "tool_calls"]


class Alternative(Frozen):
    id: int
    token: str
    bytes: list[int]
    logprob: float
    special: bool = False


class TokenLogprob(Frozen):
    """One token and its likeliest alternatives. Only the first token of an echoed prompt has no `logprob`."""

    id: int
    token: str
    bytes: list[int]
    logprob: float | None = None
    special: bool = False
    top_logprobs: list[Alternative] = []


class ToolCall(Frozen):
    id: str
    name: str
    arguments: str


class Choice(Frozen):
    """One answer. With `echo`, `text` and `logprobs` begin with the prompt's; `tokens` counts generated ones."""

    index: int
    text: str = ""
    reasoning: str | None = None
    tool_calls: list[ToolCall] = []
    call_offsets: list[int] | None = Field(None, description="Where text follows a call: each call's place in `text`.")
    logprobs: list[TokenLogprob] | None = None
    finish_reason: FinishReason
    stop_string: str | None = Field(None, description="The one that ended the answer.")
    tokens: int = 0
    reasoning_tokens: int = 0
    echoed: int = Field(0, description="How many characters of `text` are the prompt's.")


class Generated(Frozen):
    kind: Literal["generate"] = "generate"
    choices: list[Choice]
    seed: int


class Embedded(Frozen):
    kind: Literal["embed"] = "embed"
    vectors: list[str] = Field(description="Little-endian float32, in base64.")


class Reranked(Frozen):
    kind: Literal["rerank"] = "rerank"
    scores: list[float]


Output = Generated | Embedded | Reranked
