"""Reads a chat's output as it is written: the thought, the answer and the tool calls."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field

from tokenspool_shared.requests import Grammar
from tokenspool_worker.text.output.context import Context
from tokenspool_worker.text.output.cursor import END, Cursor, Reading, Sink, read_header
from tokenspool_worker.text.output.format import OutputFormat, pieces
from tokenspool_worker.text.output.transcript import Transcript
from tokenspool_worker.text.tools.calls import CallReader
from tokenspool_worker.text.tools.enforcement import CallGrammars, EagerEnforcer, Enforcer, WrongCall
from tokenspool_worker.text.tools.rules import CallRules
from tokenspool_worker.text.tools.schemas import Schema

_MOST_BLANK = 64


@dataclass(frozen=True, slots=True)
class Expectation:
    """What one job's output may hold, and what it must."""

    format: OutputFormat
    # False where a grammar binds from the first token.
    may_think: bool = True
    # The prompt has opened the thought.
    thinking: bool = False
    # The prompt ends with the first words of that thought, or else of the answer.
    begun: bool = False
    rules: CallRules | None = None
    schemas: Mapping[str, Schema] = field(default_factory=dict)
    grammars: CallGrammars | None = None
    # Binds the answer, once the model has thought and has chosen not to call a tool.
    answer: Grammar | None = None
    # How many characters of prose a model may put before a call, where it owes a call or a constrained answer.
    preamble: int = 0
    # The stop strings that are the template's own way to end a turn, and not the request's.
    turn_ends: frozenset[str] = frozenset()


class _Unwanted(Exception):
    """The model writes prose where the request allows none."""


class _Trimmer:
    """Passes text on, and holds white space back until something follows it."""

    def __init__(self, sink: Sink, *, strips_start: bool) -> None:
        self.held = ""
        self._sink = sink
        self._strips_start = strips_start

    def add(self, text: str) -> None:
        text = text.lstrip() if self._strips_start else text
        if visible := text.rstrip():
            self._sink(self.held + visible)
            self.held, self._strips_start = "", False
        self.held += text[len(visible) :]


class Reader:
    """Fills a transcript from the cursor's text. Where the output must be constrained, it tells the context."""

    def __init__(self, expected: Expectation, cursor: Cursor, transcript: Transcript, context: Context | None) -> None:
        self.thinking = expected.thinking
        # The request allows no more output.
        self.over = False
        # Where the text is that of special tokens, which is markup and never an answer.
        self.special: set[int] = set()
        self._expected = expected
        self._format = expected.format
        self._cursor = cursor
        self._transcript = transcript
        self._context = context
        self._thought = _Trimmer(transcript.reasoning.add, strips_start=not (expected.begun and expected.thinking))
        self._in_answer = expected.begun and not expected.thinking
        rules = expected.rules
        # The white space before a call is markup too.
        self._finds_strays = rules is not None and rules.strays == "anywhere"
        trims = self._finds_strays or self._format.padded
        padded = self._format.padded and not self._in_answer
        self._text = _Trimmer(transcript.text.add, strips_start=padded) if trims else None
        self.enforcer: Enforcer | None = None
        if rules and expected.grammars and context:
            self.enforcer = (EagerEnforcer if rules.eager else Enforcer)(rules, expected.grammars, cursor, context)
        self.calls = rules and CallReader(cursor, self._format, rules, expected.schemas, transcript, self.enforcer)
        self._owes = bool(expected.answer or (rules and rules.required))
        self._preamble = ""
        self._message_start = 0
        # What may begin a later thought. `<think>` does not, since answers speak of it.
        reopens = expected.may_think and self._format.thought_open.strip() != OutputFormat().thought_open
        self._reopeners = pieces(self._format.thought_open)[:1] if reopens else ()
        self._steps = self._turn()

    @property
    def holds_text(self) -> bool:
        """Some text that may belong to the answer or to a call has not reached the transcript."""
        unread = self._cursor.position < self._cursor.length
        return unread or bool(self._text and self._text.held) or bool(self.calls and self.calls.holds_text)

    def push(self, text: str) -> None:
        """Read more of the output, or `END`."""
        try:
            if self.enforcer and not self._cursor.cut_short and not self.enforcer.admits(text):
                return
        except WrongCall as wrong:
            self._steps.throw(wrong)
        else:
            self._cursor.add(text)
            self.over = next(self._steps, True) is True

    def _turn(self) -> Reading[None]:
        with suppress(_Unwanted):
            yield from self._messages()
        if self._owes and not self._transcript.call_count and not self._cursor.cut_short:
            yield from self._constrained()
        elif self._text and not (self._format.padded or self._transcript.call_count):
            self._transcript.text.add(self._text.held)

    def _constrained(self) -> Reading[None]:
        """Withdraw the last message, and have the call or the answer that is owed written in its place."""
        output, start = self._format, self._message_start
        markup = output.thought_close + output.separator if self.thinking else ""
        self.thinking = False
        self.special = set()
        if self._expected.answer and self._context:
            self._context.rewrite(start, self._expected.answer, markup + output.answer_open)
            yield from self._cursor.until((), self._transcript.text.add)
        elif self.enforcer:
            self.enforcer.rewrite(start, WrongCall(), first=True, markup=markup)
            with suppress(_Unwanted):
                yield from self._message()

    def _messages(self) -> Reading[None]:
        cursor, output = self._cursor, self._format
        while True:
            may_think = self._expected.may_think and not self._in_answer
            if (may_think and (yield from cursor.markup(output.thought_open))) or self.thinking:
                self._thought.add("" if self.thinking else "\n")
                yield from self._think()
                yield from cursor.some_of(output.separator)
                # White space belongs to a header, but only pads an answer.
                while not output.answer_open and (yield from cursor.peek()).isspace():
                    cursor.position += 1
            if not (yield from self._message()):
                return
            yield from cursor.some_of(output.thought_close + output.separator)

    def _think(self) -> Reading[None]:
        cursor, close = self._cursor, self._format.thought_close.strip()
        starts = self.calls.starts if self.calls and self._finds_strays else ()
        # A model may go on to its next message and leave the thought open.
        headers = (self._format.separator, self._format.answer_open)
        self.thinking = True
        while (found := (yield from cursor.until((close, *headers, *starts), self._add_thought))) != END:
            if found == close or found in headers:
                cursor.position += len(close) if found == close else 0
            elif not (self.calls and (yield from self.calls.end_output())):
                cursor.position += 1
                self._add_thought(found[0])
                continue
            self.thinking = False
            return

    def _message(self) -> Reading[bool]:
        """Read text and calls, and say whether another message follows."""
        cursor, output, calls = self._cursor, self._format, self.calls
        self._message_start = cursor.position
        stops = (calls.starts if calls else ()) + (() if output.answer_open else self._reopeners)
        stops += ("\n",) if self._finds_strays else ()
        boundary = (output.thought_close.strip(), output.separator) if output.answer_open else ()
        line_start, self._in_answer = not self._in_answer, False
        if line_start and cursor.cut_short and (output.answer_open or cursor.position in self.special):
            # A limit has cut a header or the thought's opening in two.
            return False
        if line_start and (yield from self._sees_thought()):
            return True
        if line_start and output.answer_open and not (yield from cursor.markup(output.answer_open)):
            if calls and (yield from calls.read(line_start=True)):
                line_start = False
            elif not (yield from read_header(cursor, output)) and cursor.cut_short:
                return False
        while not (calls and calls.satisfied):
            if line_start and calls and (yield from calls.read(line_start=True)):
                line_start = False
                continue
            found = yield from cursor.until(stops + boundary, self._add_text)
            if found == END or found in boundary or (found in self._reopeners and (yield from self._sees_thought())):
                return found != END
            line_start = found == "\n"
            if (line_start or not (calls and (yield from calls.read(line_start=False)))) and not (
                yield from cursor.sees(END)
            ):
                cursor.position += 1
                self._add_text(found[0])
        return False

    def _sees_thought(self) -> Reading[bool]:
        """Whether special tokens open a thought here."""
        cursor, start = self._cursor, self._cursor.position
        found = bool(self._reopeners) and (yield from cursor.markup(self._format.thought_open))
        places, cursor.position = range(start, cursor.position), start
        return found and not self.special.isdisjoint(places)

    def _add_thought(self, text: str) -> None:
        self._thought.add(self._without_special(text))

    def _add_text(self, text: str) -> None:
        text = self._without_special(text)
        if self._owes:
            self._add_preamble(text)
        elif self._text:
            self._text.add(text)
        else:
            self._transcript.text.add(text)

    def _add_preamble(self, text: str) -> None:
        """Clients parse a constrained answer, so prose is never passed on. It is only given room to lead to a call."""
        self._preamble += text
        visible = self._preamble.lstrip()
        is_answer = self._expected.answer is not None and visible.startswith(("{", "[", "`"))
        too_long = len(visible) > self._expected.preamble or len(self._preamble) > len(visible) + _MOST_BLANK
        if is_answer or too_long or (text.strip() and self._transcript.call_count):
            raise _Unwanted

    def _without_special(self, text: str) -> str:
        """`text` ends at the cursor."""
        places = range(self._cursor.position - len(text), self._cursor.position)
        if self.special.isdisjoint(places):
            return text
        return "".join(character for place, character in zip(places, text, strict=True) if place not in self.special)
