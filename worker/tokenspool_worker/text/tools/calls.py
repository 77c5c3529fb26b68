"""Reads tool calls in a model's own format, and in the ways that models stray from it."""

import re
from collections.abc import Mapping

import orjson

from tokenspool_worker.text.output.cursor import END, Cursor, Reading, read_header
from tokenspool_worker.text.output.format import (
    CALL_ID,
    DESCRIBED_CALLS,
    NAME,
    PYTHON_CALLS,
    CallFormat,
    OutputFormat,
    is_tag,
    pieces,
)
from tokenspool_worker.text.output.transcript import Transcript
from tokenspool_worker.text.tools.arguments import ArgumentReader
from tokenspool_worker.text.tools.enforcement import Enforcer, WrongCall
from tokenspool_worker.text.tools.rules import CallRules
from tokenspool_worker.text.tools.schemas import Schema, argument_types
from tokenspool_worker.text.tools.values import QUOTES, ValueReader, escaped

_NAME = re.compile(r"[\w.-]*")
_FENCE = "```"
_ARGUMENT_KEYS = ("arguments", "parameters", "args")
_ENVELOPE_KEYS = ("id", "type", "function")


class CallReader:
    """A call is marked if markup announces it. One that is not must name a tool on offer, and show its arguments.

    What looks like the start of a call and is none is left unread, to be passed on as text.
    """

    def __init__(
        self,
        cursor: Cursor,
        output: OutputFormat,
        rules: CallRules,
        schemas: Mapping[str, Schema],
        transcript: Transcript,
        enforcer: Enforcer | None = None,
    ) -> None:
        self._cursor = cursor
        self._output = output
        self._rules = rules
        self._schemas = schemas
        self._transcript = transcript
        self._enforcer = enforcer
        self._names = sorted(rules.names, key=len, reverse=True)
        self._own = output.calls or DESCRIBED_CALLS
        strays = (DESCRIBED_CALLS, PYTHON_CALLS) if rules.strays == "anywhere" else ()
        self._formats = list(dict.fromkeys((self._own, *strays)))
        tags = [piece for call in self._formats for piece in pieces(call.section_open + call.open) if is_tag(piece)]
        # Where a call may begin, besides the start of a line.
        self.starts = (*dict.fromkeys(tags), *(("{", "[", _FENCE) if strays else ()))
        self.whole_calls = 0
        self.cut_off = False
        # Some text may yet prove to be a call.
        self.undecided = False
        # Reads ahead for `end_output`, and keeps nothing.
        self._trial = False
        # What may stand after the last call, and the format of the list of calls that it is in.
        self._fillers: list[str] = []
        self._listed: CallFormat | None = None
        self._marked = False
        # The markup was followed by an envelope or a tool's name.
        self._begun = False
        # Up to here the text has been read as calls or their values. To try each of those again would be quadratic.
        self._tried = 0
        # Where the JSON that is being passed on began, and how much of it has been.
        self._json_start: int | None = None
        self._json_length = 0

    @property
    def satisfied(self) -> bool:
        """As many calls have been read as the request allows."""
        return self.whole_calls == self._rules.most

    @property
    def holds_text(self) -> bool:
        lags = self._json_start is not None and self._json_start + self._json_length < self._cursor.length
        return self.undecided or lags

    def read(self, *, line_start: bool) -> Reading[bool]:
        """Read the calls that stand here and the markup after them, and say whether there was one."""
        cursor = self._cursor
        if not (yield from self._enforced_call(line_start=line_start)):
            return False
        while not self.satisfied:
            yield from cursor.spaces()
            if (yield from self._enforced_call(line_start=True)):
                continue
            filler = yield from cursor.accept(*self._fillers)
            if not filler:
                break
            if filler == _FENCE:
                # Another fence would open a block of the answer's.
                self._fillers = [each for each in self._fillers if each != _FENCE]
            self._listed = None if is_tag(filler) else self._listed
        self._listed, self._fillers = None, []
        self._skip_if_cut_short()
        return True

    def end_output(self) -> Reading[bool]:
        """Whether whole calls of tools on offer stand here, after which the model stops."""
        cursor, start = self._cursor, self._cursor.position
        if start < self._tried:
            return False
        rules = self._rules.model_copy(update={"most": None})
        trial = CallReader(cursor, self._output, rules, self._schemas, Transcript(""))
        trial._trial = self.undecided = True
        found = (yield from trial.read(line_start=True)) and (yield from cursor.peek()) == END
        cursor.position, self.undecided = start, False
        found = found and not (trial.cut_off or cursor.cut_short)
        self._tried = 0 if found else trial._tried
        return found

    def _skip_if_cut_short(self) -> None:
        """Markup that a limit cut in two is no answer."""
        if self._cursor.cut_short:
            self._cursor.position = self._cursor.length - len(END)

    def _enforced_call(self, *, line_start: bool) -> Reading[bool]:
        start, calls = self._cursor.position, self._transcript.call_count
        while True:
            try:
                return (yield from self._call(line_start=line_start))
            except WrongCall as wrong:
                assert self._enforcer
                self._transcript.keep_calls(calls)
                self._enforcer.rewrite(start, wrong, first=not calls)
                self._cursor.position, self._json_start = start, None

    def _call(self, *, line_start: bool) -> Reading[bool]:
        cursor, start = self._cursor, self._cursor.position
        self.undecided, self._begun, announced = True, False, False
        attempts = [self._under_header()] if line_start and self._output.answer_open else []
        for attempt in attempts + [self._in_format(call, line_start=line_start) for call in self._formats]:
            self._marked = False
            if (yield from attempt):
                return True
            cursor.position, announced = start, announced or self._marked
        self.undecided = False
        if self._begun and self._enforcer:
            self._enforcer.unreadable_call()
        if announced:
            self._skip_if_cut_short()
        return False

    def _in_format(self, call: CallFormat, *, line_start: bool) -> Reading[bool]:
        cursor, start = self._cursor, self._cursor.position
        opener = yield from cursor.some_of(call.section_open + call.open)
        self._marked = any(map(is_tag, opener)) or call is self._listed or self._is_bound
        anywhere, after_opener = self._rules.strays == "anywhere", cursor.position
        at_start = self._rules.strays == "at_start" and line_start
        if self._marked or anywhere or at_start or self._fillers:
            fence = anywhere and (yield from cursor.piece(f"{_FENCE}json", _FENCE))
            bracket = (yield from cursor.piece("[")) or "[" in opener
            if (yield from cursor.piece("{")):
                cursor.position -= 1
                found = yield from self._envelope(call if call.name_key else DESCRIBED_CALLS)
                self._fillers += [_FENCE] * bool(fence) + ["]"] * bool(bracket) + [",", ";", "}"] if found else []
                return found and self._ended(call)
        cursor.position = after_opener
        if call.name_key or not (self._marked or (anywhere and (line_start or opener))):
            return False
        yield from cursor.spaces()
        name_start = cursor.position
        name = yield from self._name(any_name=not self._trial and self._marked)
        return bool(name) and (yield from self._named(call, name, call.head, start, name_start))

    def _under_header(self) -> Reading[bool]:
        """A message's header may name the tool anywhere in it."""
        call, start = self._own, self._cursor.position
        _, ends_header, head = call.head.partition(pieces(self._output.answer_open)[-1])
        header = (yield from read_header(self._cursor, self._output)) if ends_header else None
        words = re.findall(rf"({re.escape(call.open.strip())}|=)([\w.-]+)", header or "")
        name = next((word for lead, word in words if word in self._names or lead == call.open.strip()), None)
        self._marked = bool(name)
        return name is not None and (yield from self._named(call, name, head, start, start))

    @property
    def _is_bound(self) -> bool:
        return self._enforcer is not None and self._enforcer.bound

    def _name(self, *, any_name: bool) -> Reading[str]:
        name = (yield from self._cursor.accept(*self._names)) or ""
        if name or any_name:
            name += yield from self._cursor.span(_NAME)
        return name if any_name or name in self._names else ""

    def _named(self, call: CallFormat, name: str, head: str, start: int, name_start: int) -> Reading[bool]:
        """Read the rest of a call whose name came first. The call began at `start`."""
        cursor = self._cursor
        for piece in pieces(head):
            if piece == CALL_ID:
                yield from cursor.span(_NAME)
            elif (yield from cursor.piece(name if piece == NAME else piece)):
                self._marked |= is_tag(piece)
        arguments_start = cursor.position
        self._begun |= self._marked and name in self._names
        exact = self._is_bound or name in self._rules.enforced
        keyed = ArgumentReader(cursor, call, self._schemas.get(name, {}), exact=exact) if call.arguments else None
        if markup := keyed and (yield from keyed.stands_here()):
            self._marked |= any(map(is_tag, pieces(markup)))
        elif (name in self._names or not keyed) and (yield from cursor.piece("{")):
            keyed, arguments_start = None, cursor.position - 1
        elif self._marked and name in self._names and (yield from cursor.piece(END, *pieces(call.close))):
            cursor.position = arguments_start
            return not cursor.cut_short and self._add_whole(name, "{}", name_start) and self._ended(call)
        else:
            return False
        # Prose may well hold `name(key=1)`, so without markup that is a call only as the model's last words.
        cursor.position = start
        if not (self._marked or self._trial or (yield from self.end_output())):
            return False
        cursor.position = arguments_start
        yield from self._add_streamed(name, call, keyed, name_start)
        if keyed:
            yield from cursor.piece(*pieces(call.close)[:1])
        self._listed = None if call.open or not keyed else call
        return self._ended(call)

    def _envelope(self, call: CallFormat) -> Reading[bool]:
        """Read `{"name": ..., "arguments": {...}}`, with its keys in any order."""
        cursor, start = self._cursor, self._cursor.position
        if not self._marked and start < self._tried:
            return False
        if self._marked and self._enforcer:
            self._begun = True
            self._enforcer.begin_envelope(start)
        cursor.position += 1
        argument_keys = (call.arguments_key, *_ARGUMENT_KEYS)
        name, arguments, opened = None, None, False
        # Some models double the braces, and some put the arguments beside the name.
        if self._marked:
            yield from cursor.accept("{")
        beside: list[tuple[str, str]] = []
        while (yield from cursor.piece(*QUOTES)):
            cursor.position -= 1
            key = _string((yield from self._value()))
            if not (self._marked or opened or key in (call.name_key, *_ENVELOPE_KEYS, *argument_keys)):
                return False
            if not (yield from cursor.piece(":")):
                break
            yield from cursor.spaces()
            if key in argument_keys and name and not opened and (yield from cursor.sees("{")):
                yield from self._add_streamed(name, call, None, start)
                opened = True
            elif key == "function" and not name and (yield from cursor.accept("{")):
                # OpenAI's form, in which this key holds the envelope.
                self._tried = cursor.position
            elif key == call.name_key and not opened:
                name = _string((yield from self._value()))
                if name not in self._names and (self._trial or not self._marked):
                    return False
            elif (value := (yield from self._value())) and key in argument_keys:
                # Some models write the arguments as a string of JSON, and some write null for none.
                arguments = value if value[0] in "{[" and value != "[]" else _string(value) or "{}"
            elif value and key:
                beside.append((key, value))
            yield from cursor.piece(",")
        # A call whose arguments are whole stands, even where its last brace is missing.
        closed = yield from cursor.piece("}")
        if opened or not (closed and name and (arguments or self._marked)):
            return opened
        listed = argument_types(self._schemas.get(name, {}))
        pairs = (f'"{escaped(key)}": {value}' for key, value in beside if key in listed or key not in _ENVELOPE_KEYS)
        return self._add_whole(name, arguments or f"{{{', '.join(pairs)}}}", start)

    def _value(self) -> Reading[str]:
        parts: list[str] = []
        nests = yield from self._cursor.sees("{", "[")
        whole = yield from ValueReader(self._cursor, parts.append).read()
        if nests:
            self._tried = self._cursor.position
        return "".join(parts) if whole else ""

    def _add_whole(self, name: str, arguments: str, position: int) -> bool:
        if self._enforcer:
            self._enforcer.begin_arguments(name, DESCRIBED_CALLS, position, arguments)
        self._transcript.open_call(name).add(arguments)
        return True

    def _add_streamed(self, name: str, call: CallFormat, keyed: ArgumentReader | None, position: int) -> Reading[None]:
        if self._enforcer:
            written_as = call if keyed or not call.arguments else call.model_copy(update={"arguments": None})
            self._enforcer.begin_arguments(name, written_as, position)
        buffer, self.undecided = self._transcript.open_call(name), False

        def add(text: str) -> None:
            self._json_length += len(text)
            buffer.add(text)

        self._json_start, self._json_length = None if keyed else self._cursor.position, 0
        self.cut_off = not (yield from keyed.read(buffer.add) if keyed else ValueReader(self._cursor, add).read())
        self._json_start = None

    def _ended(self, call: CallFormat) -> bool:
        if not self.cut_off:
            self.whole_calls += 1
            self._tried = self._cursor.position
        self.undecided = False
        # What joins two messages is for the turn's reader.
        between = "" if self._output.answer_open else call.between
        self._fillers = sorted({*self._fillers, *pieces(f"{call.close} {between} {call.section_close}")}, reverse=True)
        if self._enforcer:
            self._enforcer.end_call()
        return True


def _string(value: str) -> str | None:
    try:
        parsed = orjson.loads(value)
    except orjson.JSONDecodeError:
        return None
    return parsed if isinstance(parsed, str) else None
