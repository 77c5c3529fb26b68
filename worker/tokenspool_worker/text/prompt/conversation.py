"""A request's messages and tools, as the text that the model reads."""

import json
from hashlib import sha256
from itertools import groupby
from typing import Any

import orjson

from tokenspool_shared.errors import Refusal
from tokenspool_shared.outputs import ToolCall
from tokenspool_shared.requests import GenerateRequest, Message, Tool
from tokenspool_worker.text.tokenizer import Tokenizer
from tokenspool_worker.text.tools.formats import ToolFormat, native_format
from tokenspool_worker.text.tools.offer import forces_list, offered_tools


def render_conversation(request: GenerateRequest, tokenizer: Tokenizer) -> str:
    messages, variables = request.messages, request.template_kwargs
    if not messages:
        raise Refusal("invalid_value", "`messages` is empty. Send at least one message.", param="messages")
    tools = offered_tools(request)

    if tool_format := native_format(tokenizer.chat_template):
        turns = [turn for each in messages for turn in _with_tool_fields(_turn(each), each, tool_format)]
        return tokenizer.render_chat(turns, variables | ({"tools": _signatures(tools)} if tools else {}))

    messages = _without_tool_fields(messages)
    if not tools:
        return tokenizer.render_chat([_turn(each) for each in messages], variables)
    instructions = _instructions(tools, request)
    try:
        return tokenizer.render_chat(_with_instructions(messages, instructions, "system"), variables)
    except Refusal:
        # Some templates take no system message.
        return tokenizer.render_chat(_with_instructions(messages, instructions, "user"), variables)


def _turn(message: Message) -> dict[str, Any]:
    optional = {"name": message.name, "reasoning_content": message.reasoning}
    return {"role": message.role, "content": message.content} | {key: value for key, value in optional.items() if value}


def _with_instructions(messages: list[Message], instructions: str, role: str) -> list[dict[str, Any]]:
    turns = [_turn(message) for message in messages]
    if turns[0]["role"] != role:
        return [{"role": role, "content": instructions}, *turns]
    parts = (turns[0]["content"], instructions) if role == "system" else (instructions, turns[0]["content"])
    turns[0]["content"] = "\n\n".join(parts)
    return turns


_CALL = '{"name": "the tool\'s name", "arguments": {"a parameter": "its value"}}'


def _instructions(tools: list[Tool], request: GenerateRequest) -> str:
    listing = "\n".join(_json(signature(tool)) for tool in tools)
    return f"You have these tools:\n<tools>\n{listing}\n</tools>\n{_how_to_call(request)}"


def _without_tool_fields(messages: list[Message]) -> list[Message]:
    """Calls become the assistant's text, and each run of results becomes one message of the user's."""
    turns: list[Message] = []
    for is_result, run in groupby(messages, key=lambda message: message.role == "tool"):
        if is_result:
            results = (f"<tool_response>\n{message.content}\n</tool_response>" for message in run)
            turns.append(Message(role="user", content="\n".join(results)))
        else:
            turns += map(_with_calls_as_text, run)
    return turns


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


def _signatures(tools: list[Tool]) -> list[dict[str, Any]]:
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


def _with_tool_fields(turn: dict[str, Any], message: Message, tool_format: ToolFormat) -> list[dict[str, Any]]:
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
