"""Chooses tokens. The noise is a function of (seed, choice, position), so one seed gives one text in any batch."""

import hashlib
from collections import Counter
from collections.abc import Iterable

import numpy as np
import numpy.typing as npt

from tokenspool_worker.engines.interface import Logprob, SamplingParams
from tokenspool_worker.engines.transformers.logits import Row

_BLOCK = 256
_GREEDY_BELOW = 1e-5
_LARGEST = float(np.finfo(np.float32).max) / 4


class Sampler:
    def __init__(self, params: SamplingParams, choice: int, prompt_ids: Iterable[int]) -> None:
        self._params = params
        self._key = f"{params.seed}/{choice}/"
        self._seen = set(prompt_ids) if params.repetition_penalty != 1 else set()
        self._counts: Counter[int] = Counter()
        self._bias_ids = np.fromiter(params.logit_bias.keys(), np.intp)
        self._bias = np.fromiter(params.logit_bias.values(), np.float64)
        self._penalises = bool(params.repetition_penalty != 1 or params.presence_penalty or params.frequency_penalty)
        self._adjusts = self._penalises or bool(params.logit_bias)
        self.greedy = params.temperature < _GREEDY_BELOW or params.top_k == 1 or params.top_p == 0
        self.takes_best = self.greedy and not self._adjusts

    def record(self, token: int) -> None:
        """Count an output token towards the penalties."""
        if self._penalises:
            self._seen.add(token)
            self._counts[token] += 1

    def pick(self, logits: Row, position: int, allowed: npt.NDArray[np.bool_] | None = None) -> int:
        scores = self._adjusted(logits) if self._adjusts else logits
        if allowed is not None:
            scores = np.where(allowed, scores, -np.inf)
        if self.greedy:
            return int(scores.argmax())
        with np.errstate(over="ignore"):
            weights = np.exp((scores - scores.max()) / np.float32(self._params.temperature))
        return self._draw(self._truncated(weights), position)

    def _adjusted(self, logits: Row) -> Row:
        params, scores = self._params, logits.copy()
        if params.repetition_penalty != 1:
            ids = np.fromiter(self._seen, np.intp)
            seen, penalty = scores[ids].astype(np.float64), max(params.repetition_penalty, 1e-30)
            scores[ids] = np.where(seen > 0, seen / penalty, seen * penalty).clip(-_LARGEST, _LARGEST)
        if self._counts:
            counts = np.fromiter(self._counts.values(), np.float32)
            scores[np.fromiter(self._counts, np.intp)] -= params.presence_penalty + params.frequency_penalty * counts
        scores[self._bias_ids] += self._bias.clip(-_LARGEST, _LARGEST)
        return scores

    def _truncated(self, weights: Row) -> Row:
        """Apply top-k, top-p and min-p, in that order. The likeliest token weighs 1."""
        params = self._params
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
        blocks = np.add.reduceat(weights, np.arange(0, len(weights), _BLOCK))
        bits = hashlib.shake_128(f"{self._key}{position}".encode()).digest(4 * (_BLOCK + len(blocks)))
        # Dividing a weight by exponential noise is adding Gumbel noise to its logarithm.
        noise = -np.log((np.frombuffer(bits, "<u4") + 0.5) / 2**32)
        first = int((blocks / noise[_BLOCK:]).argmax()) * _BLOCK
        within = weights[first : first + _BLOCK]
        return first + int((within / noise[: len(within)]).argmax())


def logprob_of(logits: Row, token: int, alternatives: int) -> Logprob:
    shifted = logits - logits.max()
    # JSON has no infinity.
    logprobs = np.maximum(shifted - np.log(np.exp(shifted).sum()), -9999.0)
    count = min(alternatives, len(logits))
    top = np.argpartition(logprobs, -count)[-count:].tolist() if count else []
    pairs = sorted(((each, float(logprobs[each])) for each in top), key=lambda pair: (-pair[1], pair[0]))
    return Logprob(float(logprobs[token]), pairs)
