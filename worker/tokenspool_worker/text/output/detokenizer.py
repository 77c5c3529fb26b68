"""Turns token ids into text, one at a time, and log-probabilities into their reported form."""

import codecs
from collections.abc import Iterable

from tokenspool_shared.outputs import Alternative, TokenLogprob
from tokenspool_worker.engines.interface import Logprob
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


# JSON has no infinity, and this is the floor that OpenAI reports.
_FLOOR = -9999.0


def report_logprob(tokenizer: Tokenizer, token_id: int, logprob: Logprob | None, alternatives: int) -> TokenLogprob:
    data = tokenizer.token_bytes(token_id)
    top = logprob.top[:alternatives] if logprob else ()
    return TokenLogprob(
        id=token_id,
        token=_token_text(data),
        bytes=list(data),
        logprob=_finite(logprob.logprob) if logprob else None,
        special=tokenizer.is_special(token_id),
        top_logprobs=[_alternative(tokenizer, other, value) for other, value in top],
    )


def _alternative(tokenizer: Tokenizer, token_id: int, logprob: float) -> Alternative:
    data = tokenizer.token_bytes(token_id)
    return Alternative(
        id=token_id,
        token=_token_text(data),
        bytes=list(data),
        logprob=_finite(logprob),
        special=tokenizer.is_special(token_id),
    )


def _token_text(data: bytes) -> str:
    return data.decode(errors="backslashreplace")


def _finite(logprob: float) -> float:
    return logprob if logprob > _FLOOR else _FLOOR
