"""Where a chat's prompt ends: at the template's cue, or inside the assistant's last message (a prefill)."""

from dataclasses import dataclass
from typing import Any

from tokenspool_shared.errors import Refusal
from tokenspool_shared.requests import GenerateRequest, Message
from tokenspool_worker.text.prompt.conversation import ChatFormat, render_conversation

# Stands for the prefill while the template runs, which might trim it or cut it at a tag.
_PLACE = "zqprefill"


@dataclass(frozen=True, slots=True)
class ChatPrompt:
    text: str
    # The prompt ends inside a thought.
    in_thought: bool
    # It ends with the client's own words, of that thought or else of the answer.
    begun: bool = False


def render_prompt(request: GenerateRequest, chat: ChatFormat) -> ChatPrompt:
    if not (request.continue_final_message and request.messages):
        return _cued(request, chat)
    *earlier, last = request.messages
    if last.role != "assistant" or last.tool_calls:
        found = "has tool calls" if last.tool_calls else f"has the role {last.role!r}"
        message = f"`continue_final_message` continues an assistant's text, but the last message {found}. Leave it out."
        raise Refusal("invalid_value", message, param="continue_final_message")
    thought, answer = _thought_and_answer(last, chat)
    if thought is not None:
        return _after_thought(_with(request, earlier, enable_thinking=True), chat, thought, answer)
    if not answer:
        return _cued(_with(request, earlier), chat)
    placed = [*earlier, Message(role="assistant", name=last.name, content=_PLACE)]
    text, shown, _ = render_conversation(_with(request, placed, add_generation_prompt=False), chat).rpartition(_PLACE)
    if not shown:
        message = "This model's chat template does not show an assistant's last message, so it cannot be continued."
        raise Refusal("unsupported_parameter", message, param="continue_final_message")
    return ChatPrompt((text.removesuffix(" ") if answer[0] == " " else text) + answer, in_thought=False, begun=True)


def _cued(request: GenerateRequest, chat: ChatFormat) -> ChatPrompt:
    text = render_conversation(request, chat)
    return ChatPrompt(text, in_thought=text[-128:].rstrip().endswith(chat.output.thought_open.strip()))


def _thought_and_answer(message: Message, chat: ChatFormat) -> tuple[str | None, str | None]:
    """Each is None where the message has not begun it. The thought is its `reasoning`, or stands in its text."""
    opener, close = chat.output.thought_open.strip(), chat.output.thought_close.strip()
    if (text := message.content.lstrip()).startswith(opener):
        thought, closed, answer = text.removeprefix(opener).lstrip().partition(close)
        return thought, answer.lstrip() if closed else None
    return (message.reasoning or None) if chat.thinks else None, message.content or None


def _after_thought(request: GenerateRequest, chat: ChatFormat, thought: str, answer: str | None) -> ChatPrompt:
    """Templates close a thought or drop it, so this one is written after the cue as the model would write it."""
    cue, output = _cued(request, chat), chat.output
    text = cue.text if cue.in_thought else cue.text + output.thought_open
    if answer is None:
        return ChatPrompt(text + thought, in_thought=True, begun=bool(thought))
    text += (thought.rstrip() if output.thought_close[0].isspace() else thought) + output.thought_close
    text += output.separator + (output.answer_open + answer if answer else "")
    return ChatPrompt(text, in_thought=False, begun=bool(answer))


def _with(request: GenerateRequest, messages: list[Message], **variables: Any) -> GenerateRequest:
    variables = request.template_kwargs | {"add_generation_prompt": True} | variables
    return request.model_copy(update={"messages": messages, "template_kwargs": variables})
