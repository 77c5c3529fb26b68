"""Stretching a model's rotary positions over a longer context than it was trained for."""

import math
from dataclasses import dataclass

# An empirical fit, in common use with ExLlama: a context r times the trained one wants alpha = A r² + B r + C.
_A, _B, _C = 0.28833, 0.80541, -0.13436


@dataclass(frozen=True, slots=True)
class Stretch:
    """`scale` divides the positions. `alpha` raises the base of the frequencies, which needs no fine-tuning."""

    scale: float = 1.0
    alpha: float = 1.0


def stretch(context: int, trained: int, *, scale: float | None, alpha: float | None) -> Stretch:
    """A value that is not given covers whatever the other leaves of the way from `trained` to `context`."""
    ratio = context / trained
    if alpha is None:
        rest = ratio / (scale or 1)
        return Stretch(scale or 1.0, max(1.0, _A * rest**2 + _B * rest + _C) if rest > 1 else 1.0)
    covered = (math.sqrt(_B**2 + 4 * _A * (alpha - _C)) - _B) / (2 * _A) if alpha > 1 else 1.0
    return Stretch(scale or max(1.0, ratio / covered), alpha)
