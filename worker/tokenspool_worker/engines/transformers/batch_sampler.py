"""Does what `Sampler.pick` does, from the same noise, for many rows at once and on the device that holds them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from torch.nn.functional import pad

from tokenspool_worker.engines.transformers.sampler import BLOCK, LARGEST, Sampler

# Sorting and summing take some 40 bytes for each logit.
_ROWS_AT_ONCE = 64


@dataclass(frozen=True, slots=True)
class Draw:
    """`sampler` has recorded every output token before `position`."""

    row: int
    position: int
    sampler: Sampler


def pick_all(logits: torch.Tensor, draws: Sequence[Draw]) -> dict[int, int]:
    """The token for each draw's row. The device is waited for once."""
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
