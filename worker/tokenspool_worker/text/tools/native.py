"""Tools, calls and results in the shapes that tool-aware chat templates read."""

from hashlib import sha256
from typing import Any

import orjson

from tokenspool_shared.outputs import ToolCall
from tokenspool_shared.requests import Message, Tool
from tokenspool_worker.text.tools.formats import ToolFormat


def signatures(tools: list[Tool]) -> list[dict[str, Any]]:
    return [{"type": "function", "function": signature(tool)} for tool in tools]


def signature(tool: Tool) -> dict[str, Any]:
    parameters = tool.parameters or {"type": "object", "properties": {}}
    return {"name": tool.name, "description": tool.description or "", "parameters": parameters}


def parsed_call(call: ToolCall) -> dict[str, Any]:
    """Templates write the arguments as JSON themselves. Arguments that are not JSON stay text."""
    try:
        arguments = orjson.loads(call.arguments or "{}")
        # Fails on nesting that is too deep for a template to write.
        orjson.dumps(arguments)
    except (orjson.JSONDecodeError, orjson.JSONEncodeError):
        arguments = call.arguments
    return {"name": call.name, "arguments": arguments}


def with_tool_fields(turn: dict[str, Any], message: Message, tool_format: ToolFormat) -> list[dict[str, Any]]:
    """The turns that stand for one message."""
    if message.role == "tool":
        return [turn | {"tool_call_id": _call_id(message.tool_call_id or "", tool_format)}]
    if not message.tool_calls:
        return [turn]
    calls = [
        {"id": _call_id(call.id, tool_format), "type": "function", "function": parsed_call(call)}
        for call in message.tool_calls
    ]
    if tool_format == "llama3":
        # Its template takes one call a turn.
        return [turn | {"tool_calls": [call]} for call in calls]
    return [turn | {"tool_calls": calls}]


def _call_id(call_id: str, tool_format: ToolFormat) -> str:
    # Mistral's templates take only ids of nine letters and digits.
    return sha256(call_id.encode()).hexdigest()[:9] if tool_format == "mistral" else call_id
