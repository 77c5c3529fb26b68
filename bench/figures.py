"""A measured figure and its target, and how rivals are measured side by side."""

import shutil
import statistics
from dataclasses import dataclass
from pathlib import Path

RESULTS = Path(__file__).parent / "results"
ROUNDS = 3
GPU = bool(shutil.which("nvidia-smi"))


@dataclass(frozen=True)
class Figure:
    """With a `peer`, the target bounds the ratio of `value` to it."""

    name: str
    value: float
    unit: str
    peer: float | None = None
    at_least: float | None = None
    at_most: float | None = None

    @property
    def judged(self):
        return self.value if self.peer is None else self.value / self.peer

    @property
    def missed(self):
        too_low = self.at_least is not None and self.judged < self.at_least
        return too_low or (self.at_most is not None and self.judged > self.at_most)

    def __str__(self):
        text = f"{self.name}: {self.value:.4g} {self.unit}"
        if self.peer is not None:
            text += f" against {self.peer:.4g}, {self.judged:.2f}x"
        if self.at_least is not None or self.at_most is not None:
            target = f"at least {self.at_least}" if self.at_most is None else f"at most {self.at_most}"
            text += f"  [{target}: {'MISSED' if self.missed else 'met'}]"
        return text


def alternate(rivals, rounds=ROUNDS):
    """Each rival's median. A rival is called with the round's number, which seeds prompts that no cache has seen."""
    runs = {name: [] for name in rivals}
    for number in range(1, rounds + 1):
        # Every other round runs backwards, so that drift, and what one rival leaves behind, favour none.
        for name, rival in rivals.items() if number % 2 else reversed(rivals.items()):
            runs[name].append(rival(number))
    print(
        "    runs:", "; ".join(f"{name} {[round(run, 1) for run in each]}" for name, each in runs.items()), flush=True
    )
    return {name: statistics.median(each) for name, each in runs.items()}
