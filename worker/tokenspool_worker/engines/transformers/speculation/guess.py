"""A drafted token, and the odds that tokens like it are right."""

from dataclasses import dataclass

_MEMORY = 0.97
_PRIOR_WEIGHT = 3


class HitRate:
    """How often guesses of one kind were right lately."""

    def __init__(self, prior: float) -> None:
        self._prior = prior
        self._hits = 0.0
        self._trials = 0.0

    @property
    def value(self) -> float:
        return (self._hits + _PRIOR_WEIGHT * self._prior) / (self._trials + _PRIOR_WEIGHT)

    def observe(self, hit: bool) -> None:
        self.fade(_MEMORY)
        self._hits += hit
        self._trials += 1

    def fade(self, kept: float) -> None:
        self._hits *= kept
        self._trials *= kept


@dataclass(frozen=True, slots=True)
class Guess:
    token: int
    # The first is the best predictor of this guess, given that those before it are right. All learn from it.
    rates: tuple[HitRate, ...]

    @property
    def odds(self) -> float:
        return self.rates[0].value
