"""The note beside the output file from which an interrupted run is picked up."""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from pydantic import BaseModel, Field

from tokenspool_shared.errors import StartError


class Journal(BaseModel):
    """`fingerprint` covers every request. `files` has an id for each part uploaded.

    `batches` has an id for each part started, and then for each retry. `retried` names those that have a retry.
    """

    version: int = 1
    fingerprint: str
    run: str = Field(default_factory=lambda: uuid.uuid4().hex)
    files: list[str] = []
    batches: list[str] = []
    retried: list[str] = []
    finished: bool = False

    def save(self, path: Path) -> None:
        with replacing(path) as file:
            file.write(self.model_dump_json(indent=2) + "\n")


def journal_path(output: Path) -> Path:
    return output.with_name(output.name + ".batch.json")


def read_journal(path: Path) -> Journal | None:
    try:
        return Journal.model_validate_json(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, ValueError):
        raise StartError(f"{path} cannot be read as the record of an earlier run. Delete it to start anew.") from None


@contextmanager
def replacing(path: Path, encoding: str = "utf-8") -> Iterator[TextIO]:
    """Write a file that takes the place of `path` only once it is whole."""
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}")
    try:
        try:
            with draft.open("w", encoding=encoding, errors="backslashreplace", newline="") as file:
                yield file
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise StartError(f"Cannot write {path}: {error.strerror}.") from None
