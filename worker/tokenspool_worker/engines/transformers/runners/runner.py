"""What the engine needs of a model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from tokenspool_worker.engines.transformers.logits import Logits


@dataclass(frozen=True, slots=True)
class Chunk:
    """Tokens of one sequence, from position `start`. Logits are wanted for the last `wanted` of them."""

    sequence_id: str
    tokens: list[int]
    start: int
    pages: list[int]
    wanted: int

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)


class Runner(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def paged(self) -> bool:
        """Whether all its state is in pages, which sharing a prefix and taking back a draft both need."""

    @property
    def page_size(self) -> int: ...

    @property
    def token_bytes(self) -> int:
        """What one token takes in the KV cache."""

    def allocate(self, pages: int) -> None:
        """Replace the KV cache with an empty one of this size."""

    def forward(self, chunks: Sequence[Chunk]) -> Logits:
        """The wanted rows of all chunks, in order. They are valid until the next call."""

    def forget(self, sequence_id: str) -> None: ...

    def close(self) -> None: ...


class Unsuitable(Exception):
    """A runner cannot serve a model exactly. The message says why."""
