"""The logits of one step, and log-probabilities from them."""

from functools import cached_property

import numpy as np
import numpy.typing as npt
import torch

from tokenspool_worker.engines.interface import Logprob

Row = npt.NDArray[np.float32]


class Logits:
    """[rows, vocabulary]. However many sequences read them, a GPU is waited for once for each property."""

    def __init__(self, values: torch.Tensor | Row) -> None:
        self.values = values

    @property
    def on_device(self) -> torch.Tensor | None:
        """The values, where reading `rows` would mean fetching them from a GPU."""
        return self.values if isinstance(self.values, torch.Tensor) and not self.values.is_cpu else None

    @cached_property
    def rows(self) -> Row:
        # Widened after the copy, since a GPU that has just fitted the step may have no room for more.
        return self.values if isinstance(self.values, np.ndarray) else self.values.cpu().float().numpy()

    @cached_property
    def best(self) -> list[int]:
        """The likeliest token of each row, or -1 where its logit is not a finite number."""
        found: list[int]
        if self.on_device is not None:
            top, tokens = self.on_device.max(dim=1)
            found = tokens.where(top.isfinite(), -1).tolist()
        else:
            best = self.rows.argmax(axis=1)
            found = np.where(np.isfinite(self.rows[np.arange(len(best)), best]), best, -1).tolist()
        return found


def logprob_of(logits: Row, token: int, alternatives: int) -> Logprob:
    shifted = logits - logits.max()
    # JSON has no infinity.
    logprobs = np.maximum(shifted - np.log(np.exp(shifted).sum()), -9999.0)
    count = min(alternatives, len(logits))
    top = np.argpartition(logprobs, -count)[-count:].tolist() if count else []
    pairs = sorted(((each, float(logprobs[each])) for each in top), key=lambda pair: (-pair[1], pair[0]))
    return Logprob(float(logprobs[token]), pairs)
