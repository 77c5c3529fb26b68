"""Fitting a prompt and its answer into a model's context."""

from collections.abc import Callable
from dataclasses import dataclass

from tokenspool_shared.errors import Refusal

Encode = Callable[[str], list[int]]

# Text up to this length is always tokenized whole, so its count is exact.
_EXACT_CHARACTERS = 1 << 17
# Tokens next to a cut may differ from those of the whole text, so this many are never used.
_CUT_MARGIN = 64


@dataclass(frozen=True, slots=True)
class Tokens:
    """A prompt's ids. Of a prompt far past the context these are only its two ends, and `count` is an estimate."""

    ids: list[int]
    count: int
    exact: bool = True

    @classmethod
    def of(cls, ids: list[int]) -> "Tokens":
        return cls(ids, len(ids))


@dataclass(frozen=True, slots=True)
class Window:
    """`max_tokens` is the request's limit and `default_max_tokens` the model's. Both yield to the prompt."""

    context: int
    param: str
    max_tokens: int | None = None
    default_max_tokens: int | None = None
    keep: int | None = None
    limit: int | None = None

    def tokenize(self, text: str, encode: Encode) -> Tokens:
        """Costs time in proportion to the context, however long the text is."""
        head = self._enough(text, encode, lambda size: text[:size])
        if head is None:
            return Tokens.of(encode(text))
        ids, size = head
        estimate = len(ids) * len(text) // size
        if self.keep is None and self.limit is None:
            return Tokens(ids, estimate, exact=False)
        tail = self._enough(text, encode, lambda size: text[-size:])
        return Tokens(ids + tail[0], estimate, exact=False) if tail else Tokens.of(encode(text))

    def fit(self, tokens: Tokens) -> tuple[list[int], int]:
        """The prompt's ids, truncated if the request allows it, and the most tokens that may follow them."""
        if not tokens.ids:
            raise Refusal("invalid_value", f"`{self.param}` gives no tokens. Send some text.", param=self.param)
        if self.limit is not None:
            if self.limit < 1:
                raise Refusal("invalid_value", f"`truncate` is {self.limit}, but must be 1 or more.", param="truncate")
            if tokens.exact or self.limit <= self.context:
                tokens = Tokens.of(tokens.ids[-self.limit :])
        ids = tokens.ids
        if len(ids) + (self.max_tokens != 0) > self.context:
            if self.keep is None:
                raise self._too_long(tokens)
            ids = self._truncate(tokens, self.keep)
        room = self.context - len(ids)
        wanted = self.default_max_tokens if self.max_tokens is None else self.max_tokens
        return ids, room if wanted is None else min(wanted, room)

    def _enough(self, text: str, encode: Encode, cut: Callable[[int], str]) -> tuple[list[int], int] | None:
        """The ids and length of one end of the text, if an end alone overflows the context."""
        size = max(_EXACT_CHARACTERS, 6 * self.context)
        while 2 * size < len(text):
            ids = encode(cut(size))
            if len(ids) > self.context + _CUT_MARGIN:
                return ids, size
            size *= 2
        return None

    def _truncate(self, tokens: Tokens, keep: int) -> list[int]:
        """Clients send limits past any context, so the answer gets at most half of what `keep` leaves."""
        if not 0 <= keep < self.context - 1:
            raise Refusal(
                "context_length_exceeded",
                f"`truncate.keep` is {keep}, but the context of {self.context} tokens must also hold the prompt's end "
                f"and an answer. Keep 0 to {self.context - 2}.",
                param="truncate",
            )
        answer = self.max_tokens
        if answer is None:
            answer = max(min(self.default_max_tokens or self.context, self.context // 4), 1)
        room = self.context - min(answer, (self.context - keep) // 2)
        return tokens.ids[:keep] + tokens.ids[keep - room :]

    def _too_long(self, tokens: Tokens) -> Refusal:
        count = f"{'' if tokens.exact else 'about '}{tokens.count}"
        message = (
            f"This model's maximum context length is {self.context} tokens, but the prompt has {count} tokens, "
            "which leaves no room for an answer. Shorten it, or set `truncate`."
        )
        return Refusal("context_length_exceeded", message, param=self.param)
