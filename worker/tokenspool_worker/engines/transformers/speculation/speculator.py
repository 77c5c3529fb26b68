"""Decides which sequences get drafts, from where, and how long.

A drafted token is worth its place when its chance of being accepted exceeds the tokens that the running batch would
have made in the time that it adds to the step. In a step that is already compute-bound, almost none is.
"""

import math
from collections import abc
from itertools import accumulate
from operator import mul

from tokenspool_worker.engines.decoding.continuation import Continuation
from tokenspool_worker.engines.decoding.sequence import Sequence
from tokenspool_worker.engines.transformers.scheduler import Scheduler, Span
from tokenspool_worker.engines.transformers.speculation.estimates import DraftToken, StepCost
from tokenspool_worker.engines.transformers.speculation.proposers import DraftModel, NgramProposer

_LONGEST_DRAFT = 15
# Covers the costs that `StepCost` does not see, such as attention and sampling.
_LEAST_CHANCE = 0.1
# The number of steps over which reading a backlog has to pay for itself.
_HORIZON = 64
# While the draft model is unused, its hit rate fades, so that it is tried again.
_UNUSED_DECAY = 0.99

Drafts = dict[Continuation, list[DraftToken]]


class Speculator:
    def __init__(
        self,
        scheduler: Scheduler,
        cost: StepCost,
        ngrams: NgramProposer | None = None,
        model: DraftModel | None = None,
        *,
        length: int | None = None,
        confidence: float | None = None,
    ) -> None:
        self.name = "+".join(name for name, used in (("ngram", ngrams), ("draft", model)) if used) or "off"
        self.cost = cost
        self._scheduler = scheduler
        self._ngrams = ngrams
        self._model = model
        self._length = length
        self._confidence = confidence
        self._guesses: dict[str, list[DraftToken]] = {}

    def propose(self, spans: list[Span], continuations: abc.Mapping[str, Continuation]) -> dict[str, list[int]]:
        """Drafts to follow these spans, by sequence id, with pages reserved for them."""
        self._guesses = {}
        if not self._ngrams and not self._model:
            return {}
        tokens = sum(span.end - span.start for span in spans)
        spare = self._scheduler.budget - tokens
        decoding = [continuations[each.sequence.id] for each in spans if each.start == len(each.sequence.tokens) - 1]
        limits = {each: min(self._length or _LONGEST_DRAFT, each.remaining - 1, spare) for each in decoding}
        limits = {each: limit for each, limit in limits.items() if limit > 0}
        drafts = {each: self._ngrams.propose(each.sequence, n) if self._ngrams else [] for each, n in limits.items()}
        if self._model and drafts:
            drafts |= self._ask_model(self._model, drafts, limits, tokens)
        # Guesses that are not sent still show whether their first token was right.
        self._guesses = {each.sequence.id: draft for each, draft in drafts.items()}
        return {
            each.sequence.id: [g.token for g in drafts[each][: self._scheduler.room_for_draft(each.sequence, length)]]
            for each, length in self._select(drafts, tokens, spare).items()
        }

    def learn(self, sequence: Sequence, drawn: abc.Sequence[int]) -> None:
        for guess, token in zip(self._guesses.pop(sequence.id, ()), drawn, strict=False):
            for rate in guess.rates:
                rate.observe(guess.token == token)

    def forget(self, sequence_id: str) -> None:
        for proposer in (self._ngrams, self._model):
            if proposer:
                proposer.forget(sequence_id)

    def close(self) -> None:
        if self._model:
            self._model.close()

    def _select(self, drafts: Drafts, tokens: int, spare: int) -> dict[Continuation, int]:
        """Take the likeliest guesses of all sequences while each raises the expected tokens a second."""
        chances = [
            (chance, continuation)
            for continuation, draft in drafts.items()
            for chance in accumulate((guess.chance for guess in draft), mul)
        ]
        chances.sort(key=lambda pair: -pair[0])
        lengths: dict[Continuation, int] = {}
        expected = float(tokens)
        for taken, (chance, continuation) in enumerate(chances[:spare]):
            if not self._length and chance <= self._price(expected, tokens + taken):
                break
            lengths[continuation] = lengths.get(continuation, 0) + 1
            expected += chance
        return lengths

    def _price(self, expected: float, tokens: int, drafting: float = 0) -> float:
        """What one more token costs, in tokens, where a step of `tokens` yields `expected`."""
        step = self.cost.seconds(tokens)
        if not step:
            return math.inf
        return max(_LEAST_CHANCE, expected * (self.cost.seconds(tokens + 1) - step + drafting) / step)

    def _ask_model(self, model: DraftModel, copied: Drafts, limits: dict[Continuation, int], tokens: int) -> Drafts:
        drafts: Drafts = {}
        for continuation, copy in copied.items():
            sequence = continuation.sequence
            if (copy and copy[0].chance >= model.hit_rate.value) or len(sequence.tokens) >= model.context:
                continue
            reading = model.cost.seconds(model.backlog(sequence)) / min(continuation.remaining, _HORIZON)
            price = self._price(tokens, tokens, reading + model.cost.seconds(len(copied)) / len(copied))
            if self._length or model.hit_rate.value - (copy[0].chance if copy else 0) / 2 > price:
                drafts[continuation] = []
        if not drafts:
            model.hit_rate.fade(_UNUSED_DECAY)
        growing = dict(drafts)
        while growing:
            guesses = model.guess(growing)
            for continuation, (guess, confidence) in guesses.items():
                if confidence >= (self._confidence or 0):
                    drafts[continuation].append(guess)
            drafted = sum(map(len, drafts.values()))
            expected = tokens + sum(sum(accumulate((g.chance for g in draft), mul)) for draft in drafts.values())
            price = self._price(expected, tokens + drafted, model.cost.seconds(len(growing)) / len(growing))
            growing = {
                each: drafts[each]
                for each, (_, confidence) in guesses.items()
                if confidence >= (self._confidence or 0)
                and self._keeps_drafting(model, each, drafts[each], limits, price)
            }
        return {continuation: draft for continuation, draft in drafts.items() if draft}

    def _keeps_drafting(
        self,
        model: DraftModel,
        continuation: Continuation,
        draft: list[DraftToken],
        limits: dict[Continuation, int],
        price: float,
    ) -> bool:
        sequence, length = continuation.sequence, len(draft)
        if length >= min(limits[continuation], model.context - len(sequence.tokens)):
            return False
        if not self._length and math.prod(guess.chance for guess in draft) * model.hit_rate.value <= price:
            return False
        return self._scheduler.room_for_draft(sequence, length + 1) > length
