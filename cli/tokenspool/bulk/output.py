"""Writes the answers beside the input's columns, in the input's order."""

import csv
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from tokenspool.bulk.answers import Answer
from tokenspool.bulk.journal import replacing
from tokenspool.bulk.records import column_key, unused_name

_SEPARATORS = {".csv": ",", ".tsv": "\t"}
_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@＝＋－＠]")
_NUMBER = re.compile(r"[+-]?(\d+([.,]\d*)?|\.\d+)([eE][+-]?\d+)?%?")


def write_answers(path: Path, answers: Sequence[Answer], fields: Sequence[str], *, bom: bool) -> None:
    """The name's ending picks the format. In a table, each of the schema's `fields` also gets a column."""
    suffix = path.suffix.lower()
    with replacing(path, "utf-8-sig" if bom else "utf-8") as file:
        if suffix in _SEPARATORS:
            writer = csv.writer(file, delimiter=_SEPARATORS[suffix])
            writer.writerows([_cell(value) for value in row] for row in _table(answers, fields))
        elif suffix == ".json":
            json.dump(list(_objects(answers)), file, ensure_ascii=False, indent=2)
            file.write("\n")
        else:
            file.writelines(_json_line(entry) for entry in _objects(answers))


def _headings(answers: Sequence[Answer], fields: Sequence[str]) -> tuple[list[str], list[str]]:
    """The input's columns, and ours. Where a name is taken, ours gives way."""
    columns = list(dict.fromkeys(name for answer in answers for name in answer.item.columns))
    taken = set(map(column_key, columns))
    ours = ["answer", *(f"answer.{field}" for field in fields), "status", "error"]
    return columns, [unused_name(name, taken) for name in ours]


def _table(answers: Sequence[Answer], fields: Sequence[str]) -> Iterator[list[Any]]:
    columns, ours = _headings(answers, fields)
    yield columns + ours
    for answer in answers:
        parsed = answer.value if isinstance(answer.value, dict) else {}
        yield [
            *map(answer.item.columns.get, columns),
            answer.value,
            *map(parsed.get, fields),
            answer.status,
            answer.error,
        ]


def _objects(answers: Sequence[Answer]) -> Iterator[dict[str, Any]]:
    _, ours = _headings(answers, ())
    for answer in answers:
        if answer.item.is_batch_line:
            error = answer.error and {"code": "not_run", "message": answer.error}
            unanswered = {"id": None, "custom_id": answer.item.custom_id, "response": None, "error": error}
            yield (answer.result or unanswered) | {"status": answer.status}
        else:
            yield answer.item.columns | dict(zip(ours, (answer.value, answer.status, answer.error), strict=True))


def _json_line(entry: dict[str, Any]) -> str:
    # Python's `splitlines` and some editors would break a line at these.
    text = json.dumps(entry, ensure_ascii=False)
    return re.sub("[\x85\u2028\u2029]", lambda match: f"\\u{ord(match[0]):04x}", text) + "\n"


def _cell(value: Any) -> str:
    """A leading apostrophe keeps a spreadsheet from running the text as a formula."""
    text = "" if value is None else value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text
