"""A download's progress as whole lines, for a stderr that is no terminal."""

import logging
import sys
import time
from typing import Any, Self

from huggingface_hub import constants

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_LINES = 2


def progress_class(label: str) -> Any:
    """What to pass as `tqdm_class`. It is None where the library's own bar, or its silence, is right."""
    if sys.stderr.isatty() or constants.HF_HUB_DISABLE_PROGRESS_BARS:
        return None

    class Lines:
        """The part of tqdm that a download calls. Unlike the Hub's subclass, no library can switch it off."""

        def __init__(self, *, total: int | None = None, initial: int = 0, **style: Any) -> None:
            self.total, self.n = total, initial
            self._received = initial
            self._shown: int | None = None
            self._due = 0.0
            self.refresh()

        def __enter__(self) -> Self:
            return self

        def __exit__(self, *error: object) -> None:
            self.close()

        def update(self, written: int = 1) -> None:
            self.n += written
            self.refresh()

        def update_transfer(self, received: int = 1) -> None:
            """Xet storage writes in large bursts, well after the bytes arrive."""
            self._received += received
            self.refresh()

        def set_postfix_str(self, text: str, refresh: bool = False) -> None:
            """The rate is not shown."""

        set_transfer_postfix_str = set_postfix_str

        def refresh(self) -> None:
            total = self.total or 0
            done = min(max(self.n, self._received), total)
            if total >= 2**20 and done != self._shown and time.monotonic() >= self._due:
                self._shown, self._due = done, time.monotonic() + _SECONDS_BETWEEN_LINES
                _report(f"Downloading {label}: {done / 1e6:,.0f} of {total / 1e6:,.0f} MB")

        def close(self) -> None:
            self._due = 0
            self.refresh()

    return Lines


def _report(line: str) -> None:
    # Through the log where that shows it, so that a stream of JSON records stays one.
    if log.isEnabledFor(logging.INFO) and log.hasHandlers():
        log.info("%s", line)
    else:
        print(line, file=sys.stderr, flush=True)
