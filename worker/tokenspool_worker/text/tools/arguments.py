"""Reads arguments that are written one by one, tagged or Python-like, and gives a JSON object."""

import re

from tokenspool_worker.text.output.cursor import END, Cursor, Reading, Sink
from tokenspool_worker.text.output.format import CallFormat, pieces
from tokenspool_worker.text.tools.schemas import ALL_TYPES, Schema, argument_types
from tokenspool_worker.text.tools.values import QUOTES, ValueReader, escaped, typed

_KEY = re.compile(r"[\w.$@-]*")
_CONSTANTS = {"null": ("null", "None"), "boolean": ("true", "True", "false", "False")}


class ArgumentReader:
    """Values take their types from the tool's schema. A string is passed on as it arrives, and other values whole.

    `exact` says that a grammar holds the text to the format, so that no slip of the model's need be allowed for.
    """

    def __init__(self, cursor: Cursor, call: CallFormat, schema: Schema, *, exact: bool) -> None:
        assert call.arguments
        self._cursor = cursor
        self._call = call
        self._format = call.arguments
        self._types = argument_types(schema)
        self._keys = sorted(self._types, key=len, reverse=True)
        self._exact = exact

    def stands_here(self) -> Reading[str | None]:
        """The markup of the first key, or else the end of a call without arguments, if either is next."""
        start = self._cursor.position
        if (yield from self._key()):
            found: str | None = self._format.key_open + self._format.key_close
        else:
            found = yield from self._cursor.piece(*pieces(self._call.close)[:1])
        self._cursor.position = start
        return found

    def read(self, out: Sink) -> Reading[bool]:
        """Read the arguments, and say whether they were whole."""
        out("{")
        joint = ""
        while key := (yield from self._key()):
            name, key_close = key
            out(f'{joint}"{escaped(name)}": ')
            joint = ", "
            types = self._types.get(name, ALL_TYPES)
            if self._format.string_key_close and "string" in types and len(types) > 1:
                types = {"string"} if key_close == self._format.string_key_close else types
            if not (yield from (self._quoted(types, out) if self._format.quote else self._tagged(types, out))):
                return False
        if self._cursor.cut_short and not (yield from self.stands_here()):
            return False
        out("}")
        return True

    def _key(self) -> Reading[tuple[str, str] | None]:
        """Move past the markup before a value. Give the key, and the markup that closed it."""
        cursor, start = self._cursor, self._cursor.position
        yield from cursor.some_of(self._format.separator)
        if (yield from cursor.markup(self._format.key_open)):
            yield from cursor.spaces()
            quotes = QUOTES if self._format.quote else ()
            yield from cursor.accept(*quotes)
            key_start = cursor.position
            # A listed key may hold any character.
            for read in (cursor.span(_KEY), cursor.accept(*self._keys)):
                cursor.position = key_start
                name = yield from read
                yield from cursor.accept(*quotes)
                for key_close in filter(None, (self._format.string_key_close, self._format.key_close)):
                    if name and (yield from cursor.markup(key_close)):
                        return name, key_close
        cursor.position = start
        return None

    def _tagged(self, types: set[str], out: Sink) -> Reading[bool]:
        key_close = self._format.key_close
        yield from self._cursor.accept(key_close[len(key_close.rstrip()) :])
        if "string" in types and not (yield from self._may_be_no_string(types)):
            out('"')
            whole = yield from self._tagged_text(lambda text: out(escaped(text)))
            out('"' * whole)
            return whole
        parts: list[str] = []
        whole = yield from self._tagged_text(parts.append)
        out(typed("".join(parts), types) if whole else "")
        return whole

    def _may_be_no_string(self, types: set[str]) -> Reading[bool]:
        if not types - {"string"} <= _CONSTANTS.keys():
            return True
        return bool((yield from self._cursor.sees(*(word for each in types for word in _CONSTANTS.get(each, ())))))

    def _tagged_text(self, sink: Sink) -> Reading[bool]:
        """Pass on a value's text, and move past its closing markup. That markup counts only where a value can end."""
        cursor, close = self._cursor, self._format.value_close
        closes = (close.rstrip(), close.strip())
        # A model may leave the closing tag out, and go on with the next key or the end of the call.
        slips = () if self._exact or not close.startswith("\n") else ("\n<",)
        while (found := (yield from cursor.until(closes + slips, sink))) != END:
            start = cursor.position
            cursor.position += len(found) if found in closes else 0
            after = cursor.position
            key = yield from self._key()
            if found in closes:
                ends = bool(self._exact or key or (yield from cursor.piece(END, *pieces(self._call.close))))
            else:
                ends = key[0] in self._types if key else (yield from cursor.markup(self._call.close))
            cursor.position = after if ends else start + 1
            if ends:
                return True
            sink(found[0])
        return False

    def _quoted(self, types: set[str], out: Sink) -> Reading[bool]:
        cursor, parts = self._cursor, list[str]()
        yield from cursor.spaces()
        start = cursor.position
        if quote := (yield from cursor.accept(self._format.quote, *QUOTES)):
            if "string" in types:
                out('"')
                whole = yield from self._string(quote, out)
                out('"' * whole)
                return whole
            if not (yield from self._string(quote, parts.append)):
                return False
            text, value = cursor.slice(start + len(quote), cursor.position - len(quote)), f'"{"".join(parts)}"'
            fitted = typed(text, types)
            out(value if fitted.startswith('"') else fitted)
            return True
        if not (yield from ValueReader(cursor, parts.append, self._format.quote).read()):
            return False
        value = "".join(parts)
        # A postal code written as a number is still the string that the tool asks for.
        out(typed(value, types) if types <= {"string", "null"} and value[0] not in '"[{' else value)
        return True

    def _string(self, quote: str, out: Sink) -> Reading[bool]:
        cursor = self._cursor
        if self._format.escapes or self._format.quote not in QUOTES:
            return (yield from ValueReader(cursor, out).string(quote))
        # This format escapes nothing, so a quote ends a string only where a value can end.
        while (yield from cursor.until((quote,), lambda text: out(escaped(text)))) != END:
            after = cursor.position = cursor.position + 1
            ends = yield from self._value_ends()
            cursor.position = after
            if ends:
                return True
            out(escaped(quote))
        return False

    def _value_ends(self) -> Reading[bool]:
        cursor, call = self._cursor, self._call
        separator = self._format.separator.strip()
        if self._exact:
            return bool((yield from cursor.piece(separator, call.close)))
        if (yield from cursor.sees(separator)) and (yield from self._key()):
            return True
        follows = pieces(call.between + call.section_close)
        return (yield from cursor.markup(call.close)) and bool((yield from cursor.piece(END, *follows)))
