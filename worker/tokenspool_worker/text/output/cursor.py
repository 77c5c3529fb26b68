"""A place in text that is still being written.

Readers are generators that yield where they need more text. Each method waits until more text could not change its
result, so what a reader finds does not depend on how the text was cut into tokens.
"""

import re
from collections.abc import Callable, Generator
from functools import lru_cache
from typing import TypeVar

from tokenspool_worker.text.output.format import OutputFormat, pieces

T = TypeVar("T")
Reading = Generator[None, None, T]
Sink = Callable[[str], object]

# Follows the last character. No decoder gives a lone surrogate, so a model cannot write it.
END = "\ud800"
_SPACE = re.compile(r"\s*")
_MOST_SPACE = 64
_LONGEST_HEADER = 200


class Cursor:
    def __init__(self, text: str = "") -> None:
        # A reader goes back by setting it.
        self.position = 0
        # The text was ended by a limit or a stop string, and not by the model.
        self.cut_short = False
        self._text = text

    @property
    def length(self) -> int:
        return len(self._text)

    def add(self, piece: str) -> None:
        # CPython grows a string in place only through its one reference.
        text, self._text = self._text, ""
        text += piece
        self._text = text

    def cut(self, position: int) -> None:
        """Forget the text from `position` on."""
        self._text = self._text[:position]
        self.position = min(self.position, position)

    def slice(self, start: int, end: int | None = None) -> str:
        return self._text[start:end]

    def peek(self) -> Reading[str]:
        """The next character, or `END`."""
        while self.position >= len(self._text):
            yield
        return self._text[self.position]

    def sees(self, *literals: str) -> Reading[str | None]:
        """The first of `literals` that stands here."""
        for literal in filter(None, literals):
            while not self._text.startswith(literal, self.position):
                if not literal.startswith(self._text[self.position : self.position + len(literal)]):
                    break
                yield
            else:
                return literal
        return None

    def accept(self, *literals: str) -> Reading[str | None]:
        """Move past the first of `literals` that stands here."""
        found = yield from self.sees(*literals)
        self.position += len(found or "")
        return found

    def span(self, run: re.Pattern[str], most: int = 256) -> Reading[str]:
        """Move past a run of at most `most` characters. `run` repeats one class, which does not hold `END`."""
        start = self.position
        while True:
            found = run.match(self._text, self.position, start + most)
            self.position = found.end() if found else self.position
            if self.position < len(self._text) or self.position == start + most:
                return self._text[start : self.position]
            yield

    def spaces(self, most: int = _MOST_SPACE) -> Reading[str]:
        return self.span(_SPACE, most)

    def piece(self, *literals: str) -> Reading[str | None]:
        """Move past white space and one of `literals`, or else stay."""
        start = self.position
        yield from self.spaces()
        found = yield from self.accept(*literals)
        if not found:
            self.position = start
        return found

    def markup(self, markup: str) -> Reading[bool]:
        """Move past all of `markup`, whatever its white space, or else stay."""
        start = self.position
        for piece in pieces(markup):
            if not (yield from self.piece(piece)):
                self.position = start
                return False
        return True

    def some_of(self, markup: str) -> Reading[list[str]]:
        """Move past those pieces of `markup` that stand here, and give them."""
        found = []
        for piece in pieces(markup):
            if (yield from self.piece(piece)):
                found.append(piece)
        return found

    def until(self, literals: tuple[str, ...], sink: Sink) -> Reading[str]:
        """Pass text to `sink` up to the first of `literals` or `END`. Give that, and stay before it."""
        initial = _initials(literals)
        while True:
            found = initial.search(self._text, self.position)
            start, self.position = self.position, found.start() if found else len(self._text)
            if start < self.position:
                sink(self._text[start : self.position])
            if not found:
                yield
            elif literal := (yield from self.sees(END, *literals)):
                return literal
            else:
                self.position += 1
                sink(found[0])


@lru_cache(maxsize=256)
def _initials(literals: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile(f"[{END}{re.escape(''.join(literal[:1] for literal in literals))}]")


def read_whole(text: str, read: Callable[[Cursor], Reading[T]]) -> T:
    """What a reader makes of a text that has ended."""
    reading = read(Cursor(text + END))
    try:
        next(reading)
    except StopIteration as stop:
        result: T = stop.value
        return result
    raise RuntimeError("A reader waited for more text after the end.")


def read_header(cursor: Cursor, output: OutputFormat) -> Reading[str | None]:
    """Move past a message's header, whatever it says, and give it. A header that the output's end cuts is one too."""
    start, end = cursor.position, pieces(output.answer_open)[-1]
    openers = (output.answer_open, output.thought_open, output.calls.open if output.calls else "")
    if (yield from cursor.piece(*("".join(each.partition("=")[:2]) for o in openers for each in pieces(o)[:1]))):
        cursor.position = start
        while cursor.position < start + _LONGEST_HEADER:
            if (yield from cursor.accept(end)) or (yield from cursor.sees(END)):
                return cursor.slice(start, cursor.position)
            cursor.position += 1
    cursor.position = start
    return None
