"""Telling tool calls from text in an answer that is still being written."""

import re

from tokenspool_shared.requests import Grammar
from tokenspool_worker.text.output.scanner import Scanner
from tokenspool_worker.text.output.transcript import TextBuffer, Transcript
from tokenspool_worker.text.tools.call_reader import CallReader
from tokenspool_worker.text.tools.formats import SYNTAXES, StrictCalls, ToolUse

# Mistral's newer form, `name[CALL_ID]id[ARGS]`, or any beginning of it.
_NAMED = re.compile(r"([\w.-]+)(?:\[[A-Z_]*(?:\]\w*)?)*\s*")
_LONGEST_GAP = 256


class ToolParser:
    """Is in one of three places: in text, in a gap where a call may begin, or in a call. An answer begins in a gap.

    What looked like the start of a call and was none is passed on as text.

    With strict tools, the start of a call is withdrawn before any of it is passed on, and the model writes the call
    again under `grammar`.
    """

    def __init__(self, use: ToolUse, transcript: Transcript) -> None:
        self._use = use
        self._syntax = SYNTAXES[use.format]
        self._transcript = transcript
        self._opener = Scanner([self._syntax.opener])
        self._separators = tuple(filter(None, (self._syntax.opener, *self._syntax.fillers)))
        self._reader: CallReader | None = None
        # What the gap holds beyond white space and separators. None while in text.
        self._gap: str | None = ""
        # Everything since the text or the last call ended.
        self._held: list[str] = []
        self._announced = False
        self._follows_call = False
        self._complete_calls = 0
        self._cut_off = False
        # Where the call that is being read begins in `_held`.
        self._call_start = 0
        self._withdrawn = 0
        # What the text must follow, from the last withdrawal to the end of that call.
        self.grammar: Grammar | None = None

    @property
    def satisfied(self) -> bool:
        """The one call that the request allows has been read."""
        return not self._use.parallel and self._complete_calls > 0

    @property
    def ended_whole(self) -> bool:
        """After `flush`: there are calls, and none of them lacks its end."""
        return self._complete_calls > 0 and not self._cut_off

    def push(self, text: str) -> None:
        position = 0
        while position < len(text) and not self.satisfied and not self._withdrawn:
            if self._reader:
                self._read_call(self._reader, text[position])
            elif self._gap is not None:
                self._read_gap(self._gap, text[position])
            else:
                text, position = self._read_text(text[position:]), -1
            position += 1
        if self._withdrawn:
            self._withdrawn += len(text) - position

    def take_withdrawn(self) -> int:
        """How many of the last characters pushed count as never written. Ask after every `push`."""
        withdrawn, self._withdrawn = self._withdrawn, 0
        return withdrawn

    def flush(self) -> None:
        if self._reader and self._reader.opened:
            self._cut_off = not self._reader.has_arguments
            self._complete_calls += self._reader.has_arguments
        elif self._reader or (self._gap is not None and not self._follows_call):
            self._transcript.text.add(self._shown("".join(self._held)))
        elif self._gap and not self._may_be_separator(self._gap):
            self._transcript.text.add(self._gap)
        self._transcript.text.add(self._opener.flush())

    def _read_text(self, text: str) -> str:
        """Pass text on, and give back what follows an opener."""
        before, after = self._opener.push(text)
        self._transcript.text.add(before)
        if after is not None:
            self._gap, self._held, self._announced = "", [self._syntax.opener], True
        return after or ""

    def _read_gap(self, gap: str, character: str) -> None:
        self._held.append(character)
        if character == "{" and self._begin_call(gap):
            return
        gap = self._without_separators(gap + character)
        may_be_name = self._announced and self._syntax.name_ends and _NAMED.fullmatch(gap)
        if (self._may_be_separator(gap) or may_be_name) and len(self._held) < _LONGEST_GAP:
            self._gap = gap
        elif self._follows_call:
            self._resume_text("", gap)
        else:
            self._resume_text("".join(self._held).removesuffix(gap), gap)

    def _begin_call(self, gap: str) -> bool:
        """At a `{`: whether it may begin a call."""
        self._call_start = len(self._held) - 1
        if named := _NAMED.fullmatch(gap):
            self._begin_arguments(named[1], gap)
        elif gap and gap not in self._syntax.fillers:
            return False
        elif self._announced and (strict := self._unenforced):
            self._withdraw(strict.call)
        elif self._announced:
            self._reader, self._gap = CallReader(self._transcript.open_call), ""
        elif self._syntax.bare or self._follows_call:
            # It may yet prove to be an answer in JSON, so a strict call is first read on trial.
            open_call = (lambda _: TextBuffer()) if self._unenforced else self._transcript.open_call
            self._reader, self._gap = CallReader(open_call, only=self._use.names), ""
        else:
            return False
        return True

    def _begin_arguments(self, name: str, gap: str) -> None:
        strict = self._unenforced
        if strict and name in strict.arguments:
            self._withdraw(strict.arguments[name], gap)
        elif strict and name not in self._use.names:
            self._call_start -= len(gap)
            self._withdraw(strict.call)
        else:
            self._reader, self._gap = CallReader.of_arguments(self._transcript.open_call, name), ""

    @property
    def _unenforced(self) -> StrictCalls | None:
        return None if self.grammar else self._use.strict

    def _withdraw(self, grammar: Grammar, gap: str = "") -> None:
        self._withdrawn = len(self._held) - self._call_start
        del self._held[self._call_start :]
        self._reader, self._gap, self._announced, self.grammar = None, gap, True, grammar

    def _without_separators(self, gap: str) -> str:
        while gap := gap.lstrip():
            # "[" is a separator, but may also be the start of "[TOOL_CALLS]".
            if gap != self._syntax.opener and self._syntax.opener.startswith(gap):
                break
            separator = next(filter(gap.startswith, self._separators), None)
            if separator is None:
                break
            self._announced |= separator == self._syntax.opener
            gap = gap.removeprefix(separator)
        return gap

    def _may_be_separator(self, gap: str) -> bool:
        return any(separator.startswith(gap) for separator in self._separators)

    def _read_call(self, reader: CallReader, character: str) -> None:
        self._held.append(character)
        progress = reader.push(character)
        if reader.opened and not self._announced and (strict := self._unenforced):
            self._withdraw(strict.call)
            return
        if progress == "reading":
            return
        self._reader = None
        if reader.opened:
            # A call whose arguments are whole stands, even where its last brace is missing.
            self._complete_calls += 1
            self.grammar = None
            self._gap, self._held, self._announced, self._follows_call = "", [], False, True
            if progress == "broken" and not self.satisfied:
                self._read_gap("", character)
        else:
            self._resume_text("".join(self._held[:-1]), character)

    def _resume_text(self, passed: str, unread: str) -> None:
        self._transcript.text.add(self._shown(passed))
        self._gap, self._held, self._announced, self._follows_call = None, [], False, False
        self.push(unread)

    def _shown(self, text: str) -> str:
        return text.replace(self._syntax.opener, "") if self._syntax.hides_opener else text
