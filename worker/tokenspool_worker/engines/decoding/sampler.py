"""Samples tokens: one row on the host, or many rows on the device that holds them.

Both use the same noise, a function of (seed, choice, position), so one seed gives one text in any running batch.
"""

import copy
import hashlib
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from torch.nn.functional import pad

from tokenspool_worker.engines.decoding.logits import Row
from tokenspool_worker.engines.interface import SamplingParams

BLOCK = 256
_GREEDY_BELOW = 1e-5
LARGEST = float(np.finfo(np.float32).max) / 4
# Sorting and summing take some 40 bytes for each logit.
_ROWS_AT_ONCE = 64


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


@dataclass(frozen=True, slots=True)
class Draw:
    """`sampler` has recorded every output token before `position`."""

    row: int
    position: int
    sampler: Sampler


def pick_all(logits: torch.Tensor, draws: Sequence[Draw]) -> dict[int, int]:
    """The token that `Sampler.pick` would give for each draw's row. The device is waited for once."""
    if not draws:
        return {}
    parts = [_pick(logits, draws[first : first + _ROWS_AT_ONCE]) for first in range(0, len(draws), _ROWS_AT_ONCE)]
    return dict(zip((draw.row for draw in draws), torch.cat(parts).tolist(), strict=True))


def _pick(logits: torch.Tensor, draws: Sequence[Draw]) -> torch.Tensor:
    samplers = [draw.sampler for draw in draws]
    scores = logits.index_select(0, _upload([draw.row for draw in draws], logits)).float().contiguous()
    _adjust(scores, samplers)
    top, likeliest = scores.max(dim=1, keepdim=True)
    temperatures = _upload([[1.0 if each.greedy else each.params.temperature] for each in samplers], scores).float()
    weights = ((scores - top) / temperatures).exp()
    drawn = _draw(weights * (weights >= _least_weights(weights, samplers)), draws)
    return torch.where(_upload([each.greedy for each in samplers], scores), likeliest[:, 0], drawn)


def _adjust(scores: torch.Tensor, samplers: Sequence[Sampler]) -> None:
    flat = scores.view(-1)
    places, penalties = _entries([each.repetitions() for each in samplers], scores)
    seen = flat[places].double()
    flat[places] = torch.where(seen > 0, seen / penalties, seen * penalties).clamp(-LARGEST, LARGEST).float()
    for offsets in ([each.penalties() for each in samplers], [each.biases for each in samplers]):
        places, amounts = _entries(offsets, scores)
        flat[places] = (flat[places] + amounts).float()


def _entries(
    rows: Sequence[tuple[npt.NDArray[np.intp], Any]], scores: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Each row's token ids and their numbers, as places in the flattened scores and a number for each."""
    places = np.concatenate([row * scores.shape[1] + ids for row, (ids, _) in enumerate(rows)])
    numbers = np.concatenate([np.broadcast_to(values, len(ids)) for ids, values in rows], dtype=np.float64)
    return _upload(places, scores), _upload(numbers, scores)


def _least_weights(weights: torch.Tensor, samplers: Sequence[Sampler]) -> torch.Tensor:
    """[rows, 1]: the lightest weight that top-k, top-p and min-p let through."""
    size, params = weights.shape[1], [each.params for each in samplers]
    least = _upload([[each.min_p] for each in params], weights).float()
    counts = [each.top_k if 0 < each.top_k < size else size for each in params]
    if min(counts) == size and all(each.top_p == 1 for each in params):
        return least
    ordered = weights.sort(dim=1, descending=True).values
    kth = ordered.gather(1, _upload([[count - 1] for count in counts], weights))
    sums = (ordered * (ordered >= kth)).cumsum(dim=1, dtype=torch.float64)
    shares = _upload([[float(each.top_p)] for each in params], weights)
    last = torch.searchsorted(sums, shares * sums[:, -1:]).clamp_max(size - 1)
    return least.maximum(kth).maximum(ordered.gather(1, last) * (shares < 1))


def _draw(weights: torch.Tensor, draws: Sequence[Draw]) -> torch.Tensor:
    # [rows, blocks, BLOCK]
    blocks = pad(weights, (0, -weights.shape[1] % BLOCK)).unflatten(1, (-1, BLOCK))
    noise = _upload(np.stack([draw.sampler.noise(draw.position, blocks.shape[1]) for draw in draws]), weights)
    winners = (blocks.sum(dim=2) / noise[:, BLOCK:]).argmax(dim=1)
    within = blocks.take_along_dim(winners[:, None, None], dim=1)[:, 0]
    tokens: torch.Tensor = winners * BLOCK + (within / noise[:, :BLOCK]).argmax(dim=1)
    return tokens


def _upload(numbers: npt.ArrayLike, beside: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(np.asarray(numbers)).to(beside.device, non_blocking=True)
