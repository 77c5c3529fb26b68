"""What a model reads back as its own answer, where some of what it wrote was withdrawn."""

from collections.abc import Callable
from dataclasses import dataclass

from tokenspool_shared.requests import Grammar
from tokenspool_worker.text.output.cursor import Cursor
from tokenspool_worker.text.tokenizer import Tokenizer


@dataclass(frozen=True, slots=True)
class Segment:
    """A stretch of an answer that the engine runs as one sequence, under one grammar or none."""

    grammar: Grammar | None
    # Where the grammar begins among the context's ids.
    start: int = 0


class Context:
    """The ids that the model goes on from, kept in step with the text that `cursor` reads."""

    def __init__(self, tokenizer: Tokenizer, cursor: Cursor, max_tokens: int, grammar: Grammar | None) -> None:
        self.token_ids: list[int] = []
        self.segment = Segment(grammar)
        # A grammar was begun in mid-answer, and has not ended.
        self.bound = False
        self.withdrawals = 0
        self._tokenizer = tokenizer
        self._cursor = cursor
        self._max_tokens = max_tokens
        # The text of each token since the last withdrawal, and where in the cursor's text the last one ends.
        self._pieces: list[str] = []
        self._length = 0

    def add(self, token_id: int, text: str) -> None:
        self.token_ids.append(token_id)
        self._pieces.append(text)
        self._length += len(text)

    def rewrite(self, position: int, grammar: Grammar, markup: str = "") -> None:
        """Withdraw the text from `position` on, put `markup` there unread, and go on under `grammar`."""
        # A model writes a space as part of the token that follows it, and is not used to seeing one alone.
        self._append(self._withdraw(position).rstrip(" ") + markup)
        self._cursor.cut(position)
        self._length = position
        self.segment, self.bound = Segment(grammar, len(self.token_ids)), True

    def bind(self, position: int, grammar_after: Callable[[str], Grammar]) -> None:
        """Withdraw what the cursor has not been given, and go on under a grammar that began at `position`.

        A grammar begins with a token, so `grammar_after` is given the part of that token before `position`.
        """
        written = self._withdraw(position)
        self.segment, self.bound = Segment(grammar_after(written), len(self.token_ids)), True
        self._append(written + self._cursor.slice(position))
        self._length = self._cursor.length

    def release(self) -> None:
        """End the grammar, if there is one."""
        if self.bound:
            self.segment, self.bound = Segment(None, len(self.token_ids)), False

    def _withdraw(self, position: int) -> str:
        """Drop every token with text from `position` on, and give what the first of them held before it."""
        characters, text = self._length - position, ""
        while self._pieces and (len(text) < characters or self._ends_inside_a_character()):
            self.token_ids.pop()
            text = self._pieces.pop() + text
        self._pieces.clear()
        self.withdrawals += 1
        return text[: len(text) - characters]

    def _ends_inside_a_character(self) -> bool:
        return not self._pieces[-1] and not self._tokenizer.is_special(self.token_ids[-1])

    def _append(self, text: str) -> None:
        self.token_ids += self._tokenize(text)[: self._max_tokens - len(self.token_ids)]

    def _tokenize(self, text: str) -> list[int]:
        """SentencePiece puts a space before a text, so there the tokens are taken from after a line break."""
        alone = self._tokenizer.encode(text, add_special_tokens=False) if text else []
        if self._decodes_to(alone, text):
            return alone
        anchored = self._tokenizer.encode("\n" + text, add_special_tokens=False)
        tails = (anchored[start:] for start in range(min(len(anchored), 4)))
        return next((tail for tail in tails if self._decodes_to(tail, text)), alone)

    def _decodes_to(self, token_ids: list[int], text: str) -> bool:
        return b"".join(map(self._tokenizer.token_bytes, token_ids)) == text.encode()
