"""A download's progress as whole lines, for a stderr that is no terminal."""

import logging
import sys
from typing import Any

from huggingface_hub.utils.tqdm import tqdm

log = logging.getLogger(__name__)


def progress_class(label: str) -> type[tqdm] | None:
    """What to pass as `tqdm_class`. On a terminal it is None, for the library's own bar."""
    if sys.stderr.isatty():
        return None

    class Lines(tqdm):
        def __init__(self, *args: Any, **options: Any) -> None:
            self._reported: int | None = None
            super().__init__(*args, **options | {"disable": False, "mininterval": 2, "miniters": 1, "position": 0})

        def display(self, msg: str | None = None, pos: int | None = None) -> bool:
            if (self.total or 0) >= 2**20 and self.n != self._reported:
                self._reported = self.n
                _report(f"Downloading {label}: {self.n / 1e6:,.0f} of {self.total / 1e6:,.0f} MB")
            return False

        def close(self) -> None:
            if not self.disable:
                self.display()
                # The base class ends a bar that it leaves on screen with an empty line.
                self.leave = False
            super().close()

    return Lines


def _report(line: str) -> None:
    # Through the log where that shows it, so that a stream of JSON records stays one.
    if log.isEnabledFor(logging.INFO) and log.hasHandlers():
        log.info("%s", line)
    else:
        print(line, file=sys.stderr, flush=True)
