"""What the model reads back as its own answer, where some of what it wrote was withdrawn."""

from tokenspool_worker.text.tokenizer import Tokenizer


class Context:
    def __init__(self, tokenizer: Tokenizer, max_tokens: int) -> None:
        self.token_ids: list[int] = []
        self._pieces: list[str] = []
        self._tokenizer = tokenizer
        self._max_tokens = max_tokens

    def add(self, token_id: int, text: str) -> None:
        self.token_ids.append(token_id)
        self._pieces.append(text)

    def withdraw(self, characters: int) -> None:
        """Drop the last characters. Where they begin inside a token, the rest of that token is spelt anew."""
        text = ""
        while len(text) < characters:
            self.token_ids.pop()
            text = self._pieces.pop() + text
        # A model writes a space as part of the token that follows it, and is not used to seeing one alone.
        kept = text[:-characters].rstrip(" ")
        for token_id in self._spelling(kept)[: self._max_tokens - len(self.token_ids)]:
            self.add(token_id, "")

    def _spelling(self, text: str) -> list[int]:
        """SentencePiece puts a space before a text, so there the tokens are taken from after a line break."""
        plain = self._tokenizer.encode(text, add_special_tokens=False) if text else []
        if self._spells(plain, text):
            return plain
        anchored = self._tokenizer.encode("\n" + text, add_special_tokens=False)
        tails = (anchored[start:] for start in range(len(anchored)))
        return next((tail for tail in tails if self._spells(tail, text)), plain)

    def _spells(self, token_ids: list[int], text: str) -> bool:
        return b"".join(map(self._tokenizer.token_bytes, token_ids)) == text.encode()
