"""A measured figure and its target, and how variants are measured side by side."""

import shutil
import statistics
from dataclasses import dataclass
from pathlib import Path

RESULTS = Path(__file__).parent / "results"
ROUNDS = 3
GPU = bool(shutil.which("nvidia-smi"))


@dataclass(frozen=True)
class Figure:
    """One measurement. With a `peer`, the target bounds the ratio of `value` to it."""

    name: str
    value: float
    unit: str
    peer: float | None = None
    at_least: float | None = None
    at_most: float | None = None

    @property
    def compared(self):
        return self.value if self.peer is None else self.value / self.peer

    @property
    def missed(self):
        too_low = self.at_least is not None and self.compared < self.at_least
        return too_low or (self.at_most is not None and self.compared > self.at_most)

    def __str__(self):
        text = f"{self.name}: {self.value:.4g} {self.unit}"
        if self.peer is not None:
            text += f" against {self.peer:.4g}, {self.compared:.2f}x"
        if self.at_least is not None or self.at_most is not None:
            target = f"at least {self.at_least}" if self.at_most is None else f"at most {self.at_most}"
            text += f"  [{target}: {'MISSED' if self.missed else 'met'}]"
        return text


def alternate(variants, rounds=ROUNDS):
    """Each variant's median. One is called with the round's number, which seeds prompts that no cache has seen."""
    runs = {name: [] for name in variants}
    for number in range(1, rounds + 1):
        # Every other round runs backwards, so that drift, and what one variant leaves behind, favour none.
        for name, variant in variants.items() if number % 2 else reversed(variants.items()):
            runs[name].append(variant(number))
    print(
        "    runs:", "; ".join(f"{name} {[round(run, 1) for run in each]}" for name, each in runs.items()), flush=True
    )
    return {name: statistics.median(each) for name, each in runs.items()}
