"""The body that creates a response, and its input items as messages."""

from collections.abc import Iterable
from typing import Any, Literal, Self

from pydantic import AliasChoices, Field, PrivateAttr

from tokenspool_api.dialects.conversation import (
    REFUSED_IN_CONVERSATION,
    Content,
    ConversationBody,
    Effort,
    required,
    text_of,
)
from tokenspool_api.dialects.formats import ANY_OBJECT, Format
from tokenspool_api.dialects.responses.reply import DIALECT_NAME, read_output, read_response, response_not_found
from tokenspool_api.dialects.sampling import Alternatives, Count
from tokenspool_api.http.bodies import Body, Items, Unsupported
from tokenspool_api.http.errors import missing
from tokenspool_shared.errors import Refusal
from tokenspool_shared.outputs import Generated, ToolCall
from tokenspool_shared.requests import GenerateRequest, Grammar, Message
from tokenspool_shared.settings.limits import LimitSettings
from tokenspool_shared.store.jobs.store import JobStore

LOGPROBS = "message.output_text.logprobs"

_REFUSED: Unsupported = {
    **REFUSED_IN_CONVERSATION,
    "access_programs": ({},),
    "background_options": ({},),
    "best_of": (1,),
    "context_management": ([],),
    "conversation": (),
    "image": ({}, {"context_compression": "auto"}, {"context_compression": "disabled"}),
    "n": (1,),
    "prompt": (),
    "storage_routing": ({},),
}
_ECHOED = {
    "background",
    "instructions",
    "max_output_tokens",
    "parallel_tool_calls",
    "previous_response_id",
    "reasoning",
    "store",
    "temperature",
    "top_logprobs",
    "top_p",
    "truncation",
    "user",
}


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
    def normalize(cls, fields: dict[str, Any]) -> dict[str, Any]:
        return fields | {"type": "item_reference"} if fields.keys() == {"id"} else fields

    def translate(self, param: str) -> Message:
        match self.type:
            case "message":
                role = "system" if self.role == "developer" else required(self.role, f"{param}.role")
                return Message(role=role, content=text_of(self.content, f"{param}.content"))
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
                return Message(role="tool", content=text_of(self.output, f"{param}.output"), tool_call_id=call_id)
        message = f"`{param}` has the type {self.type[:80]!r}, but only text and function calls can be served."
        raise Refusal("unsupported_content", message, param=param)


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


class TextOptions(Body):
    path = "text."
    refused = {"verbosity": ("medium",)}

    format: Format = Format(type="text")


class ReasoningOptions(Body):
    """The reasoning comes back whole, and is never summed up."""

    path = "reasoning."
    refused = {
        "context": ("auto",),
        "experimental": ({},),
        "generate_summary": ("auto",),
        "mode": ("standard",),
        "summary": ("auto",),
    }

    effort: Effort | None = None


class ResponseBody(ConversationBody):
    dialect = DIALECT_NAME
    refused = _REFUSED

    input: str | Items[InputItem] | None = None
    instructions: str | None = Field(None, description="A system message that later responses do not inherit.")
    previous_response_id: str | None = None
    max_output_tokens: Count | None = Field(None, validation_alias=AliasChoices("max_output_tokens", "max_tokens"))
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions | None = None
    include: Items[str] = Field([], description="`message.output_text.logprobs` adds log-probabilities.")
    top_logprobs: Alternatives = 0
    truncation: Literal["auto", "disabled"] = "disabled"
    store: bool = Field(True, description="Whether the response can be retrieved and continued.")
    background: bool = Field(False, description="Answer at once, and keep the job running if a stream's reader leaves.")
    user: str | None = None

    _history: list[Message] | None = PrivateAttr(None)

    @classmethod
    def normalize(cls, fields: dict[str, Any]) -> dict[str, Any]:
        if fields.get("truncation") == "auto":
            fields.setdefault("truncate", {})
        return super().normalize(fields)

    async def resolved(self, jobs: JobStore, owner: str | None) -> Self:
        body = self.model_copy()
        if isinstance(self.input, list):
            body = self.model_copy(update={"input": await _dereferenced(self.input, jobs, owner)})
        if self.previous_response_id:
            body._history = await _history(self.previous_response_id, jobs, owner)
        return body

    def grammars(self) -> dict[str, Grammar]:
        grammar = self.text.format.grammar("text.format")
        return super().grammars() | ({"text.format": grammar} if grammar else {})

    async def to_request(self, limits: LimitSettings) -> GenerateRequest:
        if self.previous_response_id and self._history is None:
            raise RuntimeError("A body with `previous_response_id` must be `resolved` first.")
        turns = (
            [Message(role="user", content=self.input)] if isinstance(self.input, str) else as_messages(self.input or ())
        )
        instructions = [Message(role="system", content=self.instructions)] if self.instructions else []
        messages = [*instructions, *(self._history or ()), *turns]
        if not messages:
            raise missing("input")
        logprobs = self.top_logprobs if self.top_logprobs or LOGPROBS in self.include else None
        effort = self.reasoning.effort if self.reasoning else None
        return await self.conversation(limits, messages, self.max_output_tokens, logprobs, effort)

    def options(self) -> dict[str, Any]:
        """The parameters that a response repeats."""
        return self.model_dump(include=_ECHOED) | {
            "text": {"format": self._text_format()},
            "tools": [{"type": "function"} | function.model_dump() for function in self.functions_offered()],
            "tool_choice": self._tool_choice(),
        }

    def _text_format(self) -> dict[str, Any]:
        """The output format in the Responses API's form, which cannot express a regex."""
        given = self.text.format
        grammar = given.grammar("text.format")
        if grammar is None or grammar.json_schema is None:
            return {"type": "text"}
        if given.type == "json_object" and grammar.json_schema == ANY_OBJECT:
            return {"type": "json_object"}
        labels = given.model_dump(include={"name", "description", "strict"}, exclude_none=True)
        return {"type": "json_schema", "name": "output", "schema": grammar.json_schema} | labels

    def _tool_choice(self) -> Any:
        choice = self.tool_choice
        if isinstance(choice, str):
            return choice
        named = [{"type": "function", "name": name} for name in choice.names()]
        return named[0] if choice.type == "function" else {"type": choice.type, "mode": choice.mode, "tools": named}


async def _history(response_id: str, jobs: JobStore, owner: str | None) -> list[Message]:
    """An earlier response's conversation and answer. They are copied, so a chain outlives its start."""
    param = "previous_response_id"
    record = await read_response(jobs, response_id, owner, param)
    if not isinstance(record.output, Generated):
        message = f"The previous response's job is {record.status}. Only one that ran to its end can be continued."
        raise Refusal("invalid_value", message, param=param)
    request = await jobs.read_request(record.id)
    if not isinstance(request, GenerateRequest) or request.messages is None:
        raise response_not_found(response_id, param)
    [choice] = record.output.choices
    answer = Message(
        role="assistant", content=choice.text, reasoning=choice.reasoning, tool_calls=choice.tool_calls or None
    )
    return [*request.messages[1 if record.envelope.options["instructions"] else 0 :], answer]


async def _dereferenced(items: list[InputItem], jobs: JobStore, owner: str | None) -> list[InputItem]:
    """The items, with each reference replaced by the output item that it names."""
    known: dict[str, InputItem] = {}
    used: set[str] = set()
    result = []
    for index, item in enumerate(items):
        if item.type == "item_reference":
            param = f"input[{index}].id"
            item_id = required(item.id, param)
            if item_id in used:
                raise Refusal("invalid_value", f"`{param}` repeats an earlier item. Send it once.", param=param)
            if item_id not in known:
                output = await read_output(jobs, await read_response(jobs, item_id, owner, param))
                known |= {each["id"]: InputItem.model_validate(each) for each in output}
            if item_id not in known:
                raise response_not_found(item_id, param)
            used.add(item_id)
            item = known[item_id]
        result.append(item)
    return result
