"""Reading one tool call's JSON, a character at a time."""

from collections.abc import Callable, Container
from typing import Literal

import orjson

from tokenspool_worker.text.output.transcript import TextBuffer

ARGUMENT_KEYS = ("arguments", "parameters")
_CALL_KEYS = ("name", "id", "type", *ARGUMENT_KEYS)

Progress = Literal["reading", "complete", "broken"]


class _Value:
    """Finds where one JSON value ends, without checking what is inside it."""

    def __init__(self) -> None:
        self.characters: list[str] = []
        self._depth = 0
        self._in_string = False
        self._escaped = False

    def ends_before(self, character: str) -> bool:
        """A number or a literal has no closing character of its own."""
        return not self._depth and not self._in_string and (character in ",}" or character.isspace())

    def ends_with(self, character: str) -> bool:
        self.characters.append(character)
        if self._escaped:
            self._escaped = False
        elif self._in_string:
            self._escaped = character == "\\"
            self._in_string = character != '"'
            return not self._in_string and not self._depth
        elif character == '"':
            self._in_string = True
        elif character in "{[":
            self._depth += 1
        elif character in "}]":
            self._depth -= 1
            return self._depth <= 0
        return False

    def string(self) -> str | None:
        try:
            value = orjson.loads("".join(self.characters))
        except orjson.JSONDecodeError:
            return None
        return value if isinstance(value, str) else None


class CallReader:
    """Reads what follows the `{` of `{"name": ..., "arguments": {...}}`, with the keys in any order.

    The call opens as soon as it has a name and its arguments begin, and they are passed on as the model wrote them.
    Where nothing but its shape marks the object as a call, `only` has the names that make it one.
    """

    def __init__(self, open_call: Callable[[str], TextBuffer], only: Container[str] | None = None) -> None:
        self._open_call = open_call
        self._only = only
        self._expects: Literal["key", "colon", "value", "comma"] = "key"
        self._value: _Value | None = None
        self._key = ""
        self._name: str | None = None
        self._held_arguments: str | None = None
        self._arguments: TextBuffer | None = None
        self._streaming = False
        self._enveloped = True

    @classmethod
    def of_arguments(cls, open_call: Callable[[str], TextBuffer], name: str) -> "CallReader":
        """For a call whose name came first, so that the object is the arguments alone."""
        reader = cls(open_call)
        reader._name, reader._key, reader._expects, reader._enveloped = name, "arguments", "value", False
        reader.push("{")
        return reader

    @property
    def opened(self) -> bool:
        return self._arguments is not None

    @property
    def has_arguments(self) -> bool:
        """The call is open and its arguments have ended."""
        return self.opened and not self._streaming

    def push(self, character: str) -> Progress:
        if self._value is not None:
            if not self._value.ends_before(character):
                return self._extend(self._value, character)
            if self._end_value(self._value) == "broken":
                return "broken"
        if character.isspace():
            return "reading"
        match self._expects, character:
            case ("key" | "comma", "}"):
                return self._close()
            case ("comma", ","):
                self._expects = "key"
            case ("colon", ":"):
                self._expects = "value"
            case ("key", '"') | ("value", _):
                return self._begin_value(character)
            case _:
                return "broken"
        return "reading"

    def _begin_value(self, character: str) -> Progress:
        are_arguments = self._expects == "value" and self._key in ARGUMENT_KEYS and character == "{"
        if are_arguments and self._name is not None and not self.opened:
            self._arguments = self._open_call(self._name)
            self._streaming = True
        self._value = _Value()
        return self._extend(self._value, character)

    def _extend(self, value: _Value, character: str) -> Progress:
        if self._streaming and self._arguments:
            self._arguments.add(character)
        return self._end_value(value) if value.ends_with(character) else "reading"

    def _end_value(self, value: _Value) -> Progress:
        self._value, self._streaming = None, False
        if self._expects == "key":
            self._key, self._expects = value.string() or "", "colon"
            return "reading" if self._only is None or self.opened or self._key in _CALL_KEYS else "broken"
        self._expects = "comma"
        if self.opened:
            return "reading" if self._enveloped else "complete"
        if self._key == "name":
            self._name = value.string()
            if not self._name or (self._only is not None and self._name not in self._only):
                return "broken"
        elif self._key in ARGUMENT_KEYS:
            # Some models write the arguments as a string of JSON, and some write null for none.
            self._held_arguments = "".join(value.characters) if value.characters[0] == "{" else value.string() or "{}"
        return "reading"

    def _close(self) -> Progress:
        if not self.opened:
            if self._name is None or (self._only is not None and self._held_arguments is None):
                return "broken"
            self._arguments = self._open_call(self._name)
            self._arguments.add(self._held_arguments or "{}")
        return "complete"
