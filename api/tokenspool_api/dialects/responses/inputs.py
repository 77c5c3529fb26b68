"""A response's input items, as messages."""

from collections.abc import Iterable
from typing import Any, Literal

from tokenspool_api.dialects.body import Body
from tokenspool_api.dialects.content import Content, missing, required, text_of
from tokenspool_shared.errors import Refusal
from tokenspool_shared.outputs import ToolCall
from tokenspool_shared.requests import Message


class InputItem(Body):
    """A `message`, `reasoning`, `function_call`, `function_call_output` or `item_reference`."""

    type: str = "message"
    id: str | None = None
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: Content | None = None
    call_id: str | None = None
    name: str | None = None
    arguments: str | None = None
    output: Content | None = None

    @classmethod
    def respell(cls, fields: dict[str, Any]) -> dict[str, Any]:
        return fields | {"type": "item_reference"} if fields.keys() == {"id"} else fields

    def translate(self, param: str) -> Message:
        match self.type:
            case "message":
                role = "system" if self.role == "developer" else required(self.role, f"{param}.role")
                return Message(role=role, content=_text(self.content, f"{param}.content"))
            case "reasoning":
                return Message(role="assistant", reasoning=text_of(self.content or "", f"{param}.content") or None)
            case "function_call":
                call = ToolCall(
                    id=required(self.call_id, f"{param}.call_id"),
                    name=required(self.name, f"{param}.name"),
                    arguments=required(self.arguments, f"{param}.arguments"),
                )
                return Message(role="assistant", tool_calls=[call])
            case "function_call_output":
                call_id = required(self.call_id, f"{param}.call_id")
                return Message(role="tool", content=_text(self.output, f"{param}.output"), tool_call_id=call_id)
        message = f"`{param}` has the type {self.type[:80]!r}, but only text and function calls can be served."
        raise Refusal("unsupported_content", message, param=param)


def _text(content: Content | None, param: str) -> str:
    if content is None:
        raise missing(param)
    return text_of(content, param)


def as_messages(items: Iterable[InputItem]) -> list[Message]:
    """The reasoning, text and calls of one turn are separate items, but one message."""
    turns: list[list[Message]] = []
    for index, item in enumerate(items):
        message = item.translate(f"input[{index}]")
        if turns and turns[-1][-1].role == message.role == "assistant" and item.type != "reasoning":
            turns[-1].append(message)
        else:
            turns.append([message])
    return [turn[0] if len(turn) == 1 else _joined(turn) for turn in turns]


def _joined(turn: list[Message]) -> Message:
    return Message(
        role="assistant",
        content="\n".join(part.content for part in turn if part.content),
        reasoning=turn[0].reasoning,
        tool_calls=[call for part in turn for call in part.tool_calls or ()] or None,
    )
