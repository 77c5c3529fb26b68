"""Reads a value as models write it, in JSON, as a Python literal or with a format's own quotes, and gives JSON."""

import json
import re
from collections.abc import Collection
from typing import Any

import orjson

from tokenspool_worker.text.output.cursor import END, Cursor, Reading, Sink, read_whole

QUOTES = ('"', "'")
_CLOSERS = {"{": "}", "[": "]", "(": "]"}
_WORD = re.compile(rf"""[^\s,:{{}}\[\]()<`"'{END}]*""")
_HEX = re.compile("[0-9A-Fa-f]*")
_HEX_DIGITS = {"x": 2, "u": 4, "U": 8}
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_CONSTANTS = {"true": "true", "True": "true", "false": "false", "False": "false", "null": "null", "None": "null"}


def escaped(text: str) -> str:
    """Text as it stands inside a JSON string."""
    return json.dumps(text, ensure_ascii=False)[1:-1]


class ValueReader:
    """Valid JSON passes through unchanged, as it arrives. `quote` is a format's own, between which nothing escapes."""

    def __init__(self, cursor: Cursor, out: Sink, quote: str = "") -> None:
        self._cursor = cursor
        self._out = out
        self._quotes = (quote, *QUOTES)
        # Something had to be supplied: a word's quotes, or brackets that were left open.
        self.repaired = False

    def read(self) -> Reading[bool]:
        """Read one value, and say whether it was whole."""
        cursor, out = self._cursor, self._out
        closers: list[str] = []
        # A comma waits for what follows it, since Python allows one before a closing bracket and JSON does not.
        held, is_key = "", False
        while True:
            held += yield from cursor.spaces()
            character = yield from cursor.peek()
            if character == END:
                return False
            if closers and (character in ",:" or character.isspace()):
                cursor.position += 1
                held += character
                is_key = closers[-1] == "}" if character == "," else is_key and character != ":"
                continue
            if closers and character in "}])":
                cursor.position += 1
                out(held.replace(",", "") + closers.pop())
            elif character in _CLOSERS:
                cursor.position += 1
                out(held + ("{" if character == "{" else "["))
                closers.append(_CLOSERS[character])
                is_key = character == "{"
            elif quote := (yield from cursor.accept(*self._quotes)):
                out(held + '"')
                if not (yield from self.string(quote)):
                    return False
                out('"')
            elif word := (yield from cursor.span(_WORD)):
                out(held + self._word(word, is_key=is_key))
            else:
                # The call's closing markup has come early.
                self.repaired = True
                out("".join(reversed(closers)) or "null")
                return True
            held = ""
            if not closers:
                return True

    def string(self, quote: str) -> Reading[bool]:
        """Read what follows an opening quote, up to and with the closing one. Neither is passed on."""
        cursor = self._cursor
        ends = (quote, "\\") if quote in QUOTES else (quote,)
        while (found := (yield from cursor.until(ends, lambda text: self._out(escaped(text))))) != END:
            cursor.position += len(found)
            if found == quote:
                return True
            self._out((yield from self._escape()))
        return False

    def _escape(self) -> Reading[str]:
        cursor = self._cursor
        start = cursor.position
        letter = yield from cursor.accept(*"\"\\/bfnrt'", *_HEX_DIGITS)
        if letter in _HEX_DIGITS:
            digits = yield from cursor.span(_HEX, _HEX_DIGITS[letter])
            if len(digits) == _HEX_DIGITS[letter] and int(digits, 16) <= 0x10FFFF:
                return f"\\u{digits}" if letter == "u" else json.dumps(chr(int(digits, 16)))[1:-1]
        elif letter:
            return letter if letter == "'" else f"\\{letter}"
        cursor.position = start
        return "\\\\"

    def _word(self, word: str, *, is_key: bool) -> str:
        if not is_key and (word in _CONSTANTS or _NUMBER.fullmatch(word)):
            return _CONSTANTS.get(word, word)
        self.repaired = True
        return f'"{escaped(word)}"'


def typed(text: str, types: Collection[str]) -> str:
    """The JSON for a value that came as text: of one of `types` if it reads as such, and otherwise a string."""
    parts: list[str] = []

    def read(cursor: Cursor) -> Reading[bool]:
        reader = ValueReader(cursor, parts.append)
        return (yield from reader.read()) and not reader.repaired and (yield from cursor.peek()) == END

    try:
        if read_whole(text.strip(), read) and types_of_value(orjson.loads("".join(parts))) & {*types} - {"string"}:
            return "".join(parts)
    except orjson.JSONDecodeError:
        pass
    return f'"{escaped(text)}"'


def types_of_value(value: Any) -> set[str]:
    """The JSON Schema types that a value has."""
    if isinstance(value, int | float) and not isinstance(value, bool):
        return {"number"} if value % 1 else {"number", "integer"}
    return {{str: "string", bool: "boolean", list: "array", dict: "object"}.get(type(value), "null")}
