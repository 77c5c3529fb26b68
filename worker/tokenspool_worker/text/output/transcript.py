"""What one choice has said, and how much of it has been sent."""

from dataclasses import dataclass, field
from hashlib import sha256

from tokenspool_shared.events import FunctionDelta, ToolCallDelta
from tokenspool_shared.outputs import ToolCall


class TextBuffer:
    """Text that only grows."""

    def __init__(self) -> None:
        self._pieces: list[str] = []
        self._taken = 0

    def add(self, text: str) -> None:
        if text:
            self._pieces.append(text)

    def take(self) -> str:
        """What was added since the last call."""
        start, self._taken = self._taken, len(self._pieces)
        return "".join(self._pieces[start:])

    def whole(self) -> str:
        return "".join(self._pieces)


@dataclass(slots=True)
class _Call:
    id: str
    name: str
    # How much text came before it.
    offset: int
    arguments: TextBuffer = field(default_factory=TextBuffer)


class Transcript:
    """The answer, the reasoning and the tool calls. A call's id depends only on `key` and the call's place."""

    def __init__(self, key: str) -> None:
        self.text = TextBuffer()
        self.reasoning = TextBuffer()
        self._key = key
        self._calls: list[_Call] = []
        self._announced = 0

    def open_call(self, name: str) -> TextBuffer:
        """Begin a call, which ends the one before it, and give the buffer for its arguments."""
        digest = sha256(f"{self._key}/{len(self._calls)}".encode()).hexdigest()
        self._calls.append(_Call(f"call_{digest[:24]}", name, len(self.text.whole())))
        return self._calls[-1].arguments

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
        self._announced = len(self._calls)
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
