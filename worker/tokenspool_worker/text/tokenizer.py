"""What the text layer needs of a model's tokenizer. Every method may be called from any thread."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol


class Tokenizer(Protocol):
    @property
    def fingerprint(self) -> str:
        """Equal for two tokenizers only if their ids mean the same."""

    @property
    def end_ids(self) -> frozenset[int]:
        """The tokens with which the model ends an answer."""

    @property
    def chat_template(self) -> str | None: ...

    @property
    def turn_ends(self) -> Sequence[str]:
        """Text that ends a chat answer, where the template's end marker is not one token of this vocabulary."""

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]: ...

    def decode(self, token_ids: Sequence[int]) -> str:
        """The text of these ids, special tokens included, with no clean-up of spaces."""

    def token_bytes(self, token_id: int) -> bytes:
        """What one token stands for, which may be part of a character. An id past the vocabulary is empty."""

    def is_special(self, token_id: int) -> bool: ...

    def token_id(self, token: str) -> int | None:
        """The id of one whole token, such as an infill marker."""

    def render_chat(self, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any]) -> str:
        """Apply the chat template, ending where the assistant's answer begins, or raise `Refusal`."""
