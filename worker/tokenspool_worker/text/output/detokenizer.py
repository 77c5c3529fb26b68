"""Token ids to text, one token at a time."""

import codecs
from collections.abc import Iterable

from tokenspool_worker.text.tokenizer import Tokenizer


class Detokenizer:
    """Works on each token's bytes, so a token costs the same however long the text is.

    The bytes of an unfinished character wait for the rest, and are dropped if the output ends first. Special tokens
    give no text, except for `markers`. `starts_text` says that no text comes before the first token.
    """

    def __init__(self, tokenizer: Tokenizer, *, starts_text: bool, markers: Iterable[str] = ()) -> None:
        self._tokenizer = tokenizer
        self._starts_text = starts_text
        self._marker_ids = {tokenizer.token_id(marker) for marker in markers}
        self._unfinished = b""

    def push(self, token_id: int) -> str:
        if self._tokenizer.is_special(token_id) and token_id not in self._marker_ids:
            return ""
        data = self._tokenizer.token_bytes(token_id)
        if self._starts_text:
            self._starts_text = False
            # SentencePiece puts a space before a text's first word, and its decoder takes that space off again.
            if data.startswith(b" ") and not self._tokenizer.decode([token_id]).startswith(" "):
                data = data[1:]
        data = self._unfinished + data
        text, used = codecs.utf_8_decode(data, "replace", False)
        self._unfinished = data[used:]
        return text

    def drop_unfinished(self) -> None:
        self._unfinished = b""
