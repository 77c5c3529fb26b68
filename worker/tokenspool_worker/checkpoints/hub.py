"""Talking to the Hub: its failures in words, the progress of a download, and uploads.

The library's own error messages are left out, since they may quote a token or a signed URL.
"""

import logging
import sys
import time
from pathlib import Path
from typing import Any, Self

from huggingface_hub import HfApi, constants, errors, get_token
from huggingface_hub.utils._validators import validate_repo_id

from tokenspool_shared.errors import StartError
from tokenspool_shared.settings.model import ModelSettings

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_LINES = 2


def check_token() -> None:
    """An HTTP library that rejects a header quotes it, in its error and in its debug log."""
    if not all("!" <= character <= "~" for character in get_token() or ""):
        raise StartError("HF_TOKEN holds a space or another character that no token has. Copy it again.")


def status_of(error: BaseException) -> int | None:
    return error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None


def explain(error: BaseException, repo_id: str) -> str:
    """A failed download's cause and fix, in words."""
    if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        error = error.__cause__
    status = status_of(error)
    token = "check that HF_TOKEN may read it" if get_token() else "set HF_TOKEN"
    if isinstance(error, errors.GatedRepoError):
        return f"The model {repo_id!r} is gated. Accept its terms at https://huggingface.co/{repo_id} and {token}."
    if isinstance(error, errors.DisabledRepoError):
        return f"The Hub has disabled the model {repo_id!r}. Choose another."
    if isinstance(error, errors.RepositoryNotFoundError) or status == 404:
        return (
            f"The model {repo_id!r} is no folder or profile here, and the Hub does not know it. "
            f"Check the spelling; if it is private, {token}."
        )
    if status in (401, 403):
        return f"The Hub refused access to {repo_id!r} (HTTP {status}). Check the spelling, and {token}."
    if isinstance(error, OSError) and error.filename:
        return f"Cannot store {repo_id!r} at {error.filename}: {error.strerror}. Choose another --models-dir."
    cause = f"HTTP {status}" if status else getattr(error, "strerror", None) or type(error).__name__
    return f"Cannot fetch {repo_id!r} from the Hub ({cause}). Check the network and the disk, or name a local folder."


def progress_class(label: str) -> Any:
    """The `tqdm_class` that shows progress as whole lines, or None on a terminal and where progress is switched off."""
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


def check_push(repo_id: str, settings: ModelSettings) -> None:
    try:
        validate_repo_id(repo_id)
    except errors.HFValidationError:
        raise StartError(f"--push-to-hub {repo_id!r} is no Hub id. Use the form `org/name`.") from None
    if settings.offline:
        raise StartError("--push-to-hub needs the network. Drop --offline.")
    check_token()
    if not get_token():
        raise StartError("--push-to-hub needs a token that may write. Set HF_TOKEN.")


def push_folder(folder: Path, repo_id: str, *, public: bool) -> str:
    """Upload the folder, and answer with the repository's address."""
    api = HfApi()
    try:
        address = api.create_repo(repo_id, private=not public, exist_ok=True)
        api.upload_folder(repo_id=address.repo_id, folder_path=folder, commit_message="Add the quantised model")
    except Exception as error:
        status = status_of(error)
        fix = f"Check that HF_TOKEN may write to {repo_id}" if status in (401, 403, 404) else "Check the network"
        cause = f"HTTP {status}" if status else type(error).__name__
        raise StartError(
            f"The model is saved in {folder}, but the upload failed ({cause}). "
            f"{fix}, then run: hf upload {repo_id} {folder}"
        ) from None
    return str(address)
