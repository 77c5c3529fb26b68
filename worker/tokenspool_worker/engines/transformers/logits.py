"""The logits of one step."""

from functools import cached_property

import numpy as np
import numpy.typing as npt
import torch

Row = npt.NDArray[np.float32]


class Logits:
    """[rows, vocabulary]. However many sequences read them, a GPU is waited for at most twice."""

    def __init__(self, values: torch.Tensor | Row) -> None:
        self._values = values

    @cached_property
    def rows(self) -> Row:
        return self._values if isinstance(self._values, np.ndarray) else self._values.float().cpu().numpy()

    @cached_property
    def best(self) -> list[int]:
        """The likeliest token of each row, or -1 where its logit is not a finite number."""
        found: list[int]
        if isinstance(self._values, torch.Tensor) and not self._values.is_cpu:
            top, tokens = self._values.max(dim=1)
            found = tokens.where(top.isfinite(), -1).tolist()
        else:
            best = self.rows.argmax(axis=1)
            found = np.where(np.isfinite(self.rows[np.arange(len(best)), best]), best, -1).tolist()
        return found
