"""A prompt with `{column}` places in it."""

import json
import re
import unicodedata
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

from tokenspool.bulk.records import Record, column_key
from tokenspool_shared.errors import StartError

# Braces around quotes are left alone, since prompts often show JSON. `{{name}}` gives `{name}`.
_PLACE = re.compile(r'\{\{(?P<escaped>[^{}]*)\}\}|\{(?P<name>[^{}"\n]*[^{}"\s][^{}"\n]*)\}')


@dataclass(frozen=True)
class Template:
    text: str

    @cached_property
    def names(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(match["name"] for match in _PLACE.finditer(self.text) if match["name"]))

    def fill(self, record: Record) -> str | None:
        """The prompt, or `None` where every column that it uses is empty."""
        columns = tuple(record.values)
        texts = {name: _as_text(record.values[find_column(name, columns, record.line)]) for name in self.names}
        if not any(texts.values()):
            return None
        return _PLACE.sub(lambda match: texts[match["name"]] if match["name"] else match[0][1:-1], self.text)


def find_column(name: str, columns: tuple[str, ...], line: int) -> str:
    matches = _matching(name, columns)
    if not matches:
        raise StartError(f"Line {line} has no {name!r}. It has {', '.join(map(repr, columns)) or 'nothing'}.")
    if len(matches) > 1:
        raise StartError(f"Line {line} has both {matches[0]!r} and {matches[1]!r}. Spell {name!r} as one of them.")
    return matches[0]


@lru_cache(maxsize=256)
def _matching(name: str, columns: tuple[str, ...]) -> list[str]:
    return [name] if name in columns else [column for column in columns if column_key(column) == column_key(name)]


def _as_text(value: Any) -> str:
    if value is None:
        return ""
    # macOS stores accents as separate characters, which a tokenizer would read as other words.
    return unicodedata.normalize(
        "NFC", value.strip() if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    )
