"""Chooses tokens. The noise is a function of (seed, choice, position), so one seed gives one text in any batch."""

import copy
import hashlib
from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np
import numpy.typing as npt

from tokenspool_worker.engines.interface import Logprob, SamplingParams
from tokenspool_worker.engines.transformers.logits import Row

BLOCK = 256
_GREEDY_BELOW = 1e-5
LARGEST = float(np.finfo(np.float32).max) / 4


class Sampler:
    def __init__(self, params: SamplingParams, choice: int, prompt_ids: Iterable[int]) -> None:
        self.params = params
        self._key = f"{params.seed}/{choice}/"
        self._seen = set(prompt_ids) if params.repetition_penalty != 1 else set()
        self._counts: Counter[int] = Counter()
        biases = np.fromiter(params.logit_bias.values(), np.float64).clip(-LARGEST, LARGEST)
        self.biases = np.fromiter(params.logit_bias.keys(), np.intp), biases
        self._penalises = bool(params.repetition_penalty != 1 or params.presence_penalty or params.frequency_penalty)
        self._adjusts = self._penalises or bool(params.logit_bias)
        self.greedy = params.temperature < _GREEDY_BELOW or params.top_k == 1 or params.top_p == 0
        self.takes_best = self.greedy and not self._adjusts

    def record(self, token: int) -> None:
        """Count an output token towards the penalties."""
        if self._penalises:
            self._seen.add(token)
            self._counts[token] += 1

    def after(self, tokens: Sequence[int]) -> "Sampler":
        """The sampler that this one would be, had it recorded these tokens too."""
        if not tokens or not self._penalises:
            return self
        later = copy.copy(self)
        later._seen, later._counts = self._seen.union(tokens), self._counts + Counter(tokens)
        return later

    def repetitions(self) -> tuple[npt.NDArray[np.intp], float]:
        """The tokens that the repetition penalty applies to, and the penalty."""
        penalty = self.params.repetition_penalty
        return np.fromiter(self._seen if penalty != 1 else (), np.intp), max(penalty, 1e-30)

    def penalties(self) -> tuple[npt.NDArray[np.intp], Row]:
        """The output's tokens, and what the presence and frequency penalties add to the logit of each."""
        counts = np.fromiter(self._counts.values(), np.float32)
        amounts: Row = -(self.params.presence_penalty + self.params.frequency_penalty * counts)
        return np.fromiter(self._counts, np.intp), amounts

    def noise(self, position: int, blocks: int) -> npt.NDArray[np.float64]:
        """[BLOCK + blocks]. Dividing a weight by this exponential noise is adding Gumbel noise to its logarithm."""
        bits = hashlib.shake_128(f"{self._key}{position}".encode()).digest(4 * (BLOCK + blocks))
        noise: npt.NDArray[np.float64] = -np.log((np.frombuffer(bits, "<u4") + 0.5) / 2**32)
        return noise

    def pick(self, logits: Row, position: int, allowed: npt.NDArray[np.bool_] | None = None) -> int:
        scores = self._adjusted(logits) if self._adjusts else logits
        if allowed is not None:
            scores = np.where(allowed, scores, -np.inf)
        if self.greedy:
            return int(scores.argmax())
        with np.errstate(over="ignore"):
            weights = np.exp((scores - scores.max()) / np.float32(self.params.temperature))
        return self._draw(self._truncated(weights), position)

    def _adjusted(self, logits: Row) -> Row:
        scores = logits.copy()
        if self.params.repetition_penalty != 1:
            ids, penalty = self.repetitions()
            seen = scores[ids].astype(np.float64)
            scores[ids] = np.where(seen > 0, seen / penalty, seen * penalty).clip(-LARGEST, LARGEST)
        for ids, amounts in (self.penalties(), self.biases):
            scores[ids] += amounts
        return scores

    def _truncated(self, weights: Row) -> Row:
        """Apply top-k, top-p and min-p, in that order. The likeliest token weighs 1."""
        params = self.params
        if 0 < params.top_k < len(weights):
            weights *= weights >= np.partition(weights, -params.top_k)[-params.top_k]
        if params.top_p < 1:
            total = float(weights.sum())
            # Lighter tokens cannot add up to the excluded mass, so they need no sorting.
            heavy = np.sort(weights[weights >= (1 - params.top_p) * total / len(weights) / 2])[::-1]
            last = int(np.searchsorted(heavy.cumsum(dtype=np.float64), params.top_p * total))
            weights *= weights >= heavy[min(last, len(heavy) - 1)]
        if params.min_p:
            weights *= weights >= params.min_p
        return weights

    def _draw(self, weights: Row, position: int) -> int:
        """Gumbel-max, first among blocks of tokens and then within the winner, which needs little noise."""
        blocks = np.add.reduceat(weights, np.arange(0, len(weights), BLOCK))
        noise = self.noise(position, len(blocks))
        first = int((blocks / noise[BLOCK:]).argmax()) * BLOCK
        within = weights[first : first + BLOCK]
        return first + int((within / noise[: len(within)]).argmax())


def logprob_of(logits: Row, token: int, alternatives: int) -> Logprob:
    shifted = logits - logits.max()
    # JSON has no infinity.
    logprobs = np.maximum(shifted - np.log(np.exp(shifted).sum()), -9999.0)
    count = min(alternatives, len(logits))
    top = np.argpartition(logprobs, -count)[-count:].tolist() if count else []
    pairs = sorted(((each, float(logprobs[each])) for each in top), key=lambda pair: (-pair[1], pair[0]))
    return Logprob(float(logprobs[token]), pairs)
