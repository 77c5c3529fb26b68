"""An engine's log-probabilities, with their tokens spelt out."""

from tokenspool_shared.outputs import Alternative, TokenLogprob
from tokenspool_worker.engines.interface import Logprob
from tokenspool_worker.text.tokenizer import Tokenizer

# JSON has no infinity, and this is the floor that OpenAI reports.
_FLOOR = -9999.0


def spell_logprob(tokenizer: Tokenizer, token_id: int, logprob: Logprob | None, alternatives: int) -> TokenLogprob:
    data = tokenizer.token_bytes(token_id)
    top = logprob.top[:alternatives] if logprob else ()
    return TokenLogprob(
        id=token_id,
        token=_spelling(data),
        bytes=list(data),
        logprob=_finite(logprob.logprob) if logprob else None,
        special=tokenizer.is_special(token_id),
        top_logprobs=[_alternative(tokenizer, rival, value) for rival, value in top],
    )


def _alternative(tokenizer: Tokenizer, token_id: int, logprob: float) -> Alternative:
    data = tokenizer.token_bytes(token_id)
    return Alternative(
        id=token_id,
        token=_spelling(data),
        bytes=list(data),
        logprob=_finite(logprob),
        special=tokenizer.is_special(token_id),
    )


def _spelling(data: bytes) -> str:
    return data.decode(errors="backslashreplace")


def _finite(logprob: float) -> float:
    return logprob if logprob > _FLOOR else _FLOOR
