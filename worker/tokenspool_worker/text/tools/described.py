"""Tools, calls and results as plain text, for chat templates that know no tools."""

import json
from itertools import groupby
from typing import Any

from tokenspool_shared.requests import GenerateRequest, Message, Tool
from tokenspool_worker.text.tools.native import parsed_call, signature
from tokenspool_worker.text.tools.offer import forces_list

_CALL = '{"name": "the tool\'s name", "arguments": {"a parameter": "its value"}}'


def instructions(tools: list[Tool], request: GenerateRequest) -> str:
    listing = "\n".join(_json(signature(tool)) for tool in tools)
    return f"You have these tools:\n<tools>\n{listing}\n</tools>\n{_how_to_call(request)}"


def as_plain_messages(messages: list[Message]) -> list[Message]:
    """Calls become the assistant's text, and each run of results becomes one message of the user's."""
    plain: list[Message] = []
    for is_result, run in groupby(messages, key=lambda message: message.role == "tool"):
        if is_result:
            results = (f"<tool_response>\n{message.content}\n</tool_response>" for message in run)
            plain.append(Message(role="user", content="\n".join(results)))
        else:
            plain += map(_with_calls_as_text, run)
    return plain


def _how_to_call(request: GenerateRequest) -> str:
    if forces_list(request):
        return f"Reply with only a JSON list of the calls that are needed:\n[{_CALL}]"
    if request.tool_choice == "required":
        return f"Reply with only one call of {request.forced_tool or 'a tool'}, in JSON:\n{_CALL}"
    if request.grammar:
        return f"To call a tool, reply with only:\n{_CALL}\nIf no tool is needed, give your answer in JSON."
    several = " Repeat that for each call." if request.parallel_tool_calls else ""
    return (
        f"To call a tool, write:\n<tool_call>\n{_CALL}\n</tool_call>\n"
        f"Its result comes back in <tool_response> tags.{several} If no tool is needed, just answer."
    )


def _with_calls_as_text(message: Message) -> Message:
    if not message.tool_calls:
        return message
    calls = [f"<tool_call>\n{_json(parsed_call(call))}\n</tool_call>" for call in message.tool_calls]
    content = "\n".join(filter(None, [message.content, *calls]))
    return message.model_copy(update={"content": content, "tool_calls": None})


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
