"""The two sources of drafts: n-grams of the sequence itself, and a small model."""

import time
from collections import abc
from dataclasses import dataclass, field

import numpy as np

from tokenspool_worker.engines.decoding.continuation import Continuation
from tokenspool_worker.engines.decoding.logits import Row
from tokenspool_worker.engines.decoding.sequence import Sequence
from tokenspool_worker.engines.transformers.runners.runner import Chunk, Runner
from tokenspool_worker.engines.transformers.speculation.estimates import DraftToken, HitRate, StepCost

# A match's length, and the first estimate of how often the token after such a match repeats.
_PRIORS = {1: 0.15, 2: 0.3, 3: 0.45, 4: 0.55, 6: 0.65, 8: 0.75, 12: 0.85, 20: 0.9}
_LONGEST = max(_PRIORS)
_CONFIDENCE_BINS = 8


class NgramProposer:
    """Drafts by finding the end of a sequence earlier in it, and copying what followed."""

    def __init__(self) -> None:
        rates = {length: (HitRate(prior),) for length, prior in _PRIORS.items()}
        self._rates = {n: rates[max(length for length in rates if length <= n)] for n in range(1, _LONGEST + 1)}
        # A character for each token, so that `str.rfind` does the search and no index is needed.
        self._texts: dict[str, str] = {}

    def propose(self, sequence: Sequence, count: int) -> list[DraftToken]:
        text = self._texts.get(sequence.id, "")
        text = self._texts[sequence.id] = text + "".join(map(chr, sequence.tokens[len(text) :]))
        matched, after = 0, len(text) - 1
        for length in _PRIORS:
            found = text.rfind(text[-length:], 0, after)
            if found < 0:
                break
            matched, after = length, found + length
        if not matched:
            return []
        # A match that runs into the end is a loop, which is expected to go round again.
        following = text[after : after + count]
        return [
            DraftToken(ord(following[index % len(following)]), self._rates[min(matched + index, _LONGEST)])
            for index in range(count)
        ]

    def forget(self, sequence_id: str) -> None:
        self._texts.pop(sequence_id, None)


@dataclass(slots=True)
class _Progress:
    """The draft cache holds the first `computed` tokens of a sequence, and then `guessed`."""

    preemptions: int
    computed: int = 0
    guessed: list[int] = field(default_factory=list)


class DraftModel:
    """Drafts with a small model, whose KV cache lies on the same page numbers as the target's.

    It reads a sequence only when asked to draft for it, so it costs nothing while it is not worth using.
    """

    def __init__(self, runner: Runner, cost: StepCost, *, context: int, vocab_size: int, step_tokens: int) -> None:
        self.cost = cost
        self.hit_rate = HitRate(0.65)
        self.context = context
        self._runner = runner
        self._vocab_size = vocab_size
        self._step_tokens = step_tokens
        self._by_confidence = [HitRate(0.2 + 0.8 * (n + 0.5) / _CONFIDENCE_BINS) for n in range(_CONFIDENCE_BINS)]
        self._progress: dict[str, _Progress] = {}
        # The digest of what each full page holds in the draft cache.
        self._filled: dict[int, bytes] = {}

    def backlog(self, sequence: Sequence) -> int:
        """How many tokens it must read before it can guess. Call it before each new draft."""
        progress = self._progress.get(sequence.id)
        if progress is None or progress.preemptions != sequence.preemptions:
            progress = self._progress[sequence.id] = _Progress(sequence.preemptions)
        last, size = len(sequence.tokens) - 1, self._runner.page_size
        for guess in progress.guessed:
            if progress.computed >= last or sequence.tokens[progress.computed] != guess:
                break
            progress.computed += 1
        progress.guessed = []
        progress.computed = min(progress.computed, last)
        for index in range(progress.computed // size, last // size):
            if self._filled.get(sequence.pages[index]) != sequence.digest(index, size):
                break
            progress.computed = (index + 1) * size
        return len(sequence.tokens) - progress.computed

    def guess(
        self, drafts: abc.Mapping[Continuation, list[DraftToken]]
    ) -> dict[Continuation, tuple[DraftToken, float]]:
        """One more token for each draft, with its confidence. A sequence with a long backlog only catches up."""
        chunks, budget = {}, max(self._step_tokens, len(drafts))
        for continuation, draft in drafts.items():
            if budget:
                chunks[continuation] = self._chunk(continuation.sequence, draft, budget)
                budget -= len(chunks[continuation].tokens)
        started = time.perf_counter()
        rows = self._runner.forward(list(chunks.values())).rows
        self.cost.observe(sum(len(chunk.tokens) for chunk in chunks.values()), time.perf_counter() - started)
        for continuation, chunk in chunks.items():
            self._note(continuation.sequence, chunk)
        ready = [(continuation, chunk.end) for continuation, chunk in chunks.items() if chunk.wanted]
        return {each: self._pick(each, row, position) for (each, position), row in zip(ready, rows, strict=True)}

    def forget(self, sequence_id: str) -> None:
        self._progress.pop(sequence_id, None)

    def close(self) -> None:
        self._runner.close()

    def _chunk(self, sequence: Sequence, draft: list[DraftToken], budget: int) -> Chunk:
        if draft:
            return Chunk(sequence.id, [draft[-1].token], len(sequence.tokens) + len(draft) - 1, sequence.pages, 1)
        start = self._progress[sequence.id].computed
        tokens = sequence.tokens[start : start + budget]
        return Chunk(sequence.id, tokens, start, sequence.pages, int(start + len(tokens) == len(sequence.tokens)))

    def _note(self, sequence: Sequence, chunk: Chunk) -> None:
        progress, size = self._progress[sequence.id], self._runner.page_size
        for index in range(chunk.start // size, (chunk.end - 1) // size + 1):
            if (index + 1) * size <= min(chunk.end, len(sequence.tokens)):
                self._filled[sequence.pages[index]] = sequence.digest(index, size)
            else:
                self._filled.pop(sequence.pages[index], None)
        if chunk.start < len(sequence.tokens):
            progress.computed = chunk.end
        else:
            progress.guessed += chunk.tokens

    def _pick(self, continuation: Continuation, row: Row, position: int) -> tuple[DraftToken, float]:
        logits = row[: self._vocab_size]
        if not np.isfinite(top := logits.max()):
            return DraftToken(0, (self._by_confidence[0], self.hit_rate)), 0.0
        # With the target's own noise, the two models agree far more often than two independent draws would.
        token = continuation.sampler.pick(logits, position)
        weights = np.exp(logits - top)
        confidence = float(weights[token] / weights.sum())
        rate = self._by_confidence[min(int(confidence * _CONFIDENCE_BINS), _CONFIDENCE_BINS - 1)]
        return DraftToken(token, (rate, self.hit_rate)), confidence
