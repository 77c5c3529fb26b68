"""Follows a run until it ends, showing its rate and the time left."""

import sys
import time
from collections import deque
from collections.abc import Callable
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from tokenspool.batches.run import Counts
from tokenspool.terminal.printing import note

_RATE_WINDOW_S = 120
_LOG_EVERY_S = 10
_MAX_PAUSE_S = 1.0


class RateEstimate:
    """The recent rate of a run, which neither earlier runs nor a wait for a worker distort."""

    def __init__(self) -> None:
        self._samples: deque[tuple[float, int]] = deque()

    def describe(self, counts: Counts, now: float) -> str:
        samples = self._samples
        if len(samples) == 1 and samples[0][1] == counts.answered:
            samples.clear()
        samples.append((now, counts.answered))
        while len(samples) > 2 and now - samples[1][0] > _RATE_WINDOW_S:
            samples.popleft()
        words = [f"{counts.answered:,} of {counts.total:,} lines"]
        if counts.failed:
            words.append(f"{counts.failed:,} failed")
        if (gained := counts.answered - samples[0][1]) > 0 and now > samples[0][0]:
            rate = gained / (now - samples[0][0])
            words.append(f"{rate:,.1f} a second" if rate >= 1 else f"{60 * rate:.1f} a minute")
            if not counts.finished:
                words.append(f"about {timedelta(seconds=round((counts.total - counts.answered) / rate))} left")
        return ", ".join(words)


def follow(read_counts: Callable[[], Counts], *, until_finished: bool) -> Counts:
    """Shows a bar on a terminal, or a line now and then in a log. Waits at least until the API has checked the file."""
    estimate, pause, next_log = RateEstimate(), 0.05, 0.0
    at_terminal = sys.stderr.isatty()
    columns = BarColumn(), TextColumn("{task.description}")
    with Progress(*columns, console=Console(stderr=True, quiet=not at_terminal), auto_refresh=False) as bar:
        task = bar.add_task("", total=None)
        while True:
            counts, now = read_counts(), time.monotonic()
            description = estimate.describe(counts, now)
            bar.update(task, description=description, completed=counts.answered, total=counts.total, refresh=True)
            if not at_terminal and (now >= next_log or counts.finished):
                note(description)
                next_log = now + _LOG_EVERY_S
            if counts.finished or (counts.checked and not until_finished):
                return counts
            time.sleep(pause := min(1.5 * pause, _MAX_PAUSE_S))
