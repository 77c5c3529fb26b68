"""Reads JSON Lines, and also one JSON array or objects that span lines."""

import json
import re

from tokenspool.bulk.records import Record
from tokenspool_shared.errors import StartError

_BETWEEN_VALUES = re.compile(r"[\s,]*")


def read_json(text: str, name_for_strings: str) -> list[Record]:
    """A value that is a string becomes a record with that one column."""
    decoder = json.JSONDecoder(parse_constant=lambda _: None)  # pandas writes a missing value as NaN.
    at, end = 0, len(text.rstrip())
    if text.lstrip().startswith("[") and text[end - 1] == "]":
        at, end = text.index("[") + 1, end - 1
    records, line, counted = [], 1, 0
    while (gap := _BETWEEN_VALUES.match(text, at)) and (start := gap.end()) < end:
        line, counted = line + text.count("\n", counted, start), start
        try:
            value, at = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            place = f"column {error.colno}" if error.lineno == line else f"line {error.lineno}"
            raise StartError(f"Line {line} is not valid JSON: {error.msg.removesuffix(' at')} at {place}.") from None
        except (RecursionError, ValueError):
            raise StartError(f"Line {line} is nested too deeply, or holds a number that is too long.") from None
        if not isinstance(value, dict | str):
            raise StartError(f"Line {line} must be a JSON object or a string, and is {text[start:at][:40]}.")
        records.append(Record(line, value if isinstance(value, dict) else {name_for_strings: value}))
    return records
