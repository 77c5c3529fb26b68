"""What one choice has said, and how much of it has been sent."""

from collections import defaultdict
from dataclasses import dataclass
from hashlib import sha256

from tokenspool_shared.events import FunctionDelta, TokenEvent, ToolCallDelta
from tokenspool_shared.outputs import ToolCall


class TextBuffer:
    """Text that only grows."""

    def __init__(self) -> None:
        self._pieces: list[str] = []
        self._taken = 0
        # How many of the next characters an earlier attempt has sent already.
        self.sent_before = 0

    def add(self, text: str) -> None:
        if text:
            self._pieces.append(text)

    def take(self) -> str:
        """What is still to be sent."""
        start, self._taken = self._taken, len(self._pieces)
        text, skipped = "".join(self._pieces[start:]), self.sent_before
        self.sent_before = max(skipped - len(text), 0)
        return text[skipped:]

    def whole(self) -> str:
        return "".join(self._pieces)


@dataclass(slots=True)
class _Call:
    id: str
    name: str
    # How much text came before it.
    offset: int
    arguments: TextBuffer


class Transcript:
    """The answer, the reasoning and the tool calls. A call's id depends only on `key` and the call's place."""

    def __init__(self, key: str) -> None:
        self.text = TextBuffer()
        self.reasoning = TextBuffer()
        self._key = key
        self._calls: list[_Call] = []
        self._arguments: defaultdict[int, TextBuffer] = defaultdict(TextBuffer)
        self._announced = 0

    @property
    def call_count(self) -> int:
        return len(self._calls)

    def count_as_sent(self, event: TokenEvent) -> None:
        """Note what an earlier attempt sent. Its release may have held back more of the same tokens' text, or less."""
        self.text.sent_before += len(event.text)
        self.reasoning.sent_before += len(event.reasoning or "")
        for delta in event.tool_calls or ():
            self._arguments[delta.index].sent_before += len(delta.function.arguments or "")
            self._announced = delta.index + 1

    def keep_calls(self, count: int) -> None:
        """Withdraw the calls after the first `count`, of which nothing has been sent."""
        while len(self._calls) > count:
            self._calls.pop()
            del self._arguments[len(self._calls)]

    def open_call(self, name: str) -> TextBuffer:
        """Begin a call, which ends the one before it, and give the buffer for its arguments."""
        digest = sha256(f"{self._key}/{len(self._calls)}".encode()).hexdigest()
        arguments = self._arguments[len(self._calls)]
        self._calls.append(_Call(f"call_{digest[:24]}", name, len(self.text.whole()), arguments))
        return arguments

    def take_calls(self) -> list[ToolCallDelta] | None:
        """One delta for each call that began or grew since the last time."""
        if not self._calls:
            return None
        deltas = []
        for index in range(max(self._announced - 1, 0), len(self._calls)):
            call = self._calls[index]
            arguments = call.arguments.take()
            if index >= self._announced:
                function = FunctionDelta(name=call.name, arguments=arguments)
                deltas.append(ToolCallDelta(index=index, id=call.id, type="function", function=function))
            elif arguments:
                deltas.append(ToolCallDelta(index=index, function=FunctionDelta(arguments=arguments)))
        self._announced = max(self._announced, len(self._calls))
        return deltas or None

    def call_offsets(self, text: str, count: int) -> list[int] | None:
        """The places of the last `count` calls in `text`, which ends the answer so far. None if all follow it."""
        if not (text and count):
            return None
        start = len(self.text.whole()) - len(text)
        offsets = [call.offset - start for call in self._calls[-count:]]
        return offsets if offsets[0] < len(text) else None

    def calls(self) -> list[ToolCall]:
        return [ToolCall(id=call.id, name=call.name, arguments=call.arguments.whole()) for call in self._calls]
