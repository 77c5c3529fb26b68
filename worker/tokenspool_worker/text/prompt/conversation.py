"""A request's messages and tools, as the text that the model reads."""

from typing import Any

from tokenspool_shared.errors import Refusal
from tokenspool_shared.requests import GenerateRequest, Message
from tokenspool_worker.text.tokenizer import Tokenizer
from tokenspool_worker.text.tools import described, native
from tokenspool_worker.text.tools.formats import native_format
from tokenspool_worker.text.tools.offer import offered_tools


def render_conversation(request: GenerateRequest, tokenizer: Tokenizer) -> str:
    messages, variables = request.messages, request.template_kwargs
    if not messages:
        raise Refusal("invalid_value", "`messages` is empty. Send at least one message.", param="messages")
    tools = offered_tools(request)

    if tool_format := native_format(tokenizer.chat_template):
        turns = [turn for each in messages for turn in native.with_tool_fields(_turn(each), each, tool_format)]
        return tokenizer.render_chat(turns, variables | ({"tools": native.signatures(tools)} if tools else {}))

    messages = described.as_plain_messages(messages)
    if not tools:
        return tokenizer.render_chat([_turn(each) for each in messages], variables)
    instructions = described.instructions(tools, request)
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
