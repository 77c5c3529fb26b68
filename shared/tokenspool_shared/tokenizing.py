"""Questions for a model's tokenizer, which only workers hold, and their answers."""

from typing import Annotated, Literal

from pydantic import Field

from tokenspool_shared.errors import Problem
from tokenspool_shared.frozen import Frozen
from tokenspool_shared.requests import GenerateRequest


class Tokenize(Frozen):
    """Asks for the prompt that a request would give the model, however long it is."""

    kind: Literal["tokenize"] = "tokenize"
    request: GenerateRequest
    add_special_tokens: bool = Field(True, description="Whether a bare prompt gets the tokenizer's start token.")
    with_pieces: bool = False


class Detokenize(Frozen):
    kind: Literal["detokenize"] = "detokenize"
    token_ids: list[int]


class Tokenized(Frozen):
    """The answer to either question. `pieces` has each token's text, and `text` answers a `Detokenize`."""

    token_ids: list[int] = []
    pieces: list[str] | None = None
    text: str = ""
    context: int


Question = Annotated[Tokenize | Detokenize, Field(discriminator="kind")]
Answer = Tokenized | Problem
