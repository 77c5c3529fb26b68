"""A name for a set of weights that depends on their bytes alone."""

import hashlib
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from platformdirs import user_cache_path

_SHA256 = re.compile(r"[0-9a-f]{64}")
_WORTH_REMEMBERING = 64 * 2**20


def fingerprint_files(paths: Sequence[Path]) -> str:
    with ThreadPoolExecutor(4) as pool:
        return hashlib.sha256("".join(pool.map(_digest, paths)).encode()).hexdigest()[:32]


def _digest(path: Path) -> str:
    # The Hub's cache names a large file's blob by its SHA-256.
    if path.is_symlink() and (blob := path.readlink()).parent.name == "blobs" and _SHA256.fullmatch(blob.name):
        return blob.name
    status = path.stat()
    if status.st_size < _WORTH_REMEMBERING:
        return _read_digest(path)
    identity = (str(path.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    note = user_cache_path("tokenspool") / "digests" / hashlib.sha256(repr(identity).encode()).hexdigest()
    with suppress(OSError):
        if _SHA256.fullmatch(digest := note.read_text(errors="replace")):
            return digest
    digest = _read_digest(path)
    with suppress(OSError):
        note.parent.mkdir(parents=True, exist_ok=True)
        note.write_text(digest)
    return digest


def _read_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
