"""What an input file holds, whatever its format."""

import re
import unicodedata
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, slots=True)
class Record:
    """One row, object or line. `line` is where it starts in the file."""

    line: int
    values: dict[str, Any]


def column_key(name: str) -> str:
    """Names are one column where they differ only in letter case, spaces, underscores or hyphens."""
    return re.sub(r"[\s_\-\u200b]+", " ", unicodedata.normalize("NFKC", name)).strip().casefold()


def unused_name(name: str, taken: set[str]) -> str:
    """`name`, or else `name_2` and so on. `taken` holds column keys, and gains this one."""
    candidate, number = name, 1
    while column_key(candidate) in taken:
        number += 1
        candidate = f"{name}_{number}"
    taken.add(column_key(candidate))
    return candidate
