"""Telling tool calls from text in an answer that is still being written."""

import re

from tokenspool_worker.text.scanner import Scanner
from tokenspool_worker.text.tools.call_reader import CallReader
from tokenspool_worker.text.tools.formats import SYNTAXES, ToolUse
from tokenspool_worker.text.transcript import Transcript

# Mistral's newer spelling, `name[CALL_ID]id[ARGS]`, or any beginning of it.
_NAMED = re.compile(r"([\w.-]+)(?:\[[A-Z_]*(?:\]\w*)?)*\s*")
_LONGEST_GAP = 256


class ToolParser:
    """Is in one of three places: in text, in a gap where a call may begin, or in a call. An answer begins in a gap.

    What looked like the start of a call and was none is passed on as text.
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
        while position < len(text) and not self.satisfied:
            if self._reader:
                self._read_call(self._reader, text[position])
            elif self._gap is not None:
                self._read_gap(self._gap, text[position])
            else:
                text, position = self._read_text(text[position:]), -1
            position += 1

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
        if character == "{" and (reader := self._reader_after(gap)):
            self._reader, self._gap = reader, ""
            return
        gap = self._without_separators(gap + character)
        may_be_name = self._announced and self._syntax.name_ends and _NAMED.fullmatch(gap)
        if (self._may_be_separator(gap) or may_be_name) and len(self._held) < _LONGEST_GAP:
            self._gap = gap
        elif self._follows_call:
            self._resume_text("", gap)
        else:
            self._resume_text("".join(self._held).removesuffix(gap), gap)

    def _reader_after(self, gap: str) -> CallReader | None:
        open_call = self._transcript.open_call
        if not gap or gap in self._syntax.fillers:
            if self._announced:
                return CallReader(open_call)
            return CallReader(open_call, only=self._use.names) if self._syntax.bare or self._follows_call else None
        named = _NAMED.fullmatch(gap)
        return CallReader.of_arguments(open_call, named[1]) if named else None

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
        if progress == "reading":
            return
        self._reader = None
        if reader.opened:
            # A call whose arguments are whole stands, even where its last brace is missing.
            self._complete_calls += 1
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
