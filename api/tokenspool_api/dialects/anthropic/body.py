"""The bodies that create a message and that count its tokens."""

from typing import Any, Literal

from pydantic import AliasChoices, Field, field_validator

from tokenspool_api.dialects.anthropic.blocks import Blocks, Turn, as_messages, tool_changes
from tokenspool_api.dialects.conversation import REFUSED_IN_CONVERSATION, ConversationBody, Effort
from tokenspool_api.dialects.formats import Format, Schema
from tokenspool_api.dialects.sampling import StopStrings, TokenLimitOrZero
from tokenspool_api.dialects.tools import Function, Name
from tokenspool_api.http.bodies import Body, Items, Unsupported, check_limit, unsupported
from tokenspool_api.http.errors import missing
from tokenspool_shared.errors import Refusal
from tokenspool_shared.requests import GenerateRequest, Grammar, Message
from tokenspool_shared.settings.limits import LimitSettings

_REFUSED: Unsupported = {**REFUSED_IN_CONVERSATION, "best_of": (1,), "compaction": (), "n": (1,)}


class ToolDefinition(Body):
    """A tool of the client's. Any other `type` is one that Anthropic runs or defines, and is left out."""

    type: str = "custom"
    name: Name | None = None
    description: str | None = None
    input_schema: Schema | None = None
    strict: bool = Field(False, description="Enforce `input_schema` under `auto` too. A forced call always follows it.")
    defer_loading: bool = Field(False, description="Hide the tool until a `tool_reference` block names it.")

    @classmethod
    def normalize(cls, fields: dict[str, Any]) -> dict[str, Any]:
        """Anthropic's own tools have no schema, so one that has is the client's, whatever its type says."""
        if "input_schema" in fields:
            return fields | {"type": "custom"}
        if fields.get("type") == "function":
            raise unsupported("tools", "It has a tool in OpenAI's form. Give each a `name` and an `input_schema`.")
        return fields

    def function(self, param: str) -> Function:
        if self.name is None:
            raise missing(f"{param}.name")
        return Function(name=self.name, description=self.description, parameters=self.input_schema, strict=self.strict)


class ToolUse(Body):
    """Anthropic's `tool_choice`."""

    type: Literal["auto", "any", "tool", "none"]
    name: Name | None = None
    disable_parallel_tool_use: bool = False

    def as_in_chat(self) -> str | dict[str, str]:
        if self.type != "tool":
            return "required" if self.type == "any" else self.type
        if self.name is None:
            raise missing("tool_choice.name")
        return {"type": "function", "name": self.name}


class Thinking(Body):
    type: str = Field(description="Any type but `disabled` turns thinking on.")


class OutputConfig(Body):
    effort: Effort | None = Field(None, description="Goes to the chat template as `reasoning_effort`.")
    format: Format | None = None


class CountTokensBody(ConversationBody):
    """A message's body, with no need for `max_tokens`."""

    dialect = "message"
    dialect_needs = frozenset({"anthropic_messages"})
    refused = _REFUSED

    messages: Items[Turn] = Field(min_length=1, description="The answer continues a last turn of the assistant's.")
    system: Blocks = []
    max_tokens: TokenLimitOrZero | None = None
    stop: StopStrings | None = Field(None, validation_alias=AliasChoices("stop_sequences", "stop"))
    tools: Items[ToolDefinition] | None = None  # type: ignore[assignment]
    thinking: Thinking = Thinking(type="disabled")
    output_config: OutputConfig = OutputConfig()
    output_format: Format | None = Field(None, description="The older place of `output_config.format`.")

    @classmethod
    def normalize(cls, fields: dict[str, Any]) -> dict[str, Any]:
        if "thread" in fields:
            # On this code, the tool loop of Anthropic's SDK goes on without a thread.
            message = "`thread` is not supported. Leave it out, and send the whole conversation."
            raise Refusal("thread_unsupported_request", message, param="thread")
        if isinstance(choice := fields.get("tool_choice"), dict) and choice.get("disable_parallel_tool_use"):
            fields["parallel_tool_calls"] = False
        if isinstance(metadata := fields.get("metadata"), dict):
            fields["metadata"] = {name: value for name, value in metadata.items() if value is not None}
        if fields.get("service_tier") == "standard_only":
            fields["service_tier"] = "default"
        return super().normalize(fields)

    @field_validator("tool_choice", mode="before", json_schema_input_type=ToolUse)
    @classmethod
    def _read_tool_choice(cls, value: Any) -> str | dict[str, str]:
        return ToolUse.model_validate(value).as_in_chat()

    def functions_offered(self) -> list[Function]:
        tools = self.tools or []
        forced = [] if isinstance(self.tool_choice, str) else self.tool_choice.names()
        changes = tool_changes(self.messages) | dict.fromkeys(forced, True)
        # Anthropic's own search is left out, and without it the model could never find a deferred tool.
        shows_deferred = any(tool.type.startswith("tool_search_tool") for tool in tools)
        functions = []
        for index, tool in enumerate(tools):
            if tool.type != "custom":
                if tool.name in forced:
                    raise unsupported("tool_choice", f"It demands a {tool.type[:80]!r} tool, which only Anthropic has.")
            elif changes.get(tool.name, shows_deferred or not tool.defer_loading):
                functions.append(tool.function(f"tools[{index}]"))
        return functions

    def grammars(self) -> dict[str, Grammar]:
        formats = {"output_config.format": self.output_config.format, "output_format": self.output_format}
        found = {param: grammar for param, given in formats.items() if given and (grammar := given.grammar(param))}
        return super().grammars() | found

    async def to_request(self, limits: LimitSettings) -> GenerateRequest:
        messages = as_messages(self.system, self.messages)
        if messages[-1:] == [Message(role="assistant")]:
            # An empty prefill asks for nothing.
            messages.pop()
        if not messages:
            raise missing("messages[0].content")
        if messages[-1].tool_calls:
            message = "`messages` ends with a `tool_use`. Add a user's turn with its `tool_result`."
            raise Refusal("invalid_value", message, param="messages")
        check_limit("stop_sequences", len(self.stop or ()), limits.max_stop_strings, "strings")
        body = self.model_copy(update={"continue_final_message": messages[-1].role == "assistant"})
        request = await body.conversation(limits, messages, self.max_tokens, None, self.output_config.effort)
        thinking = {"enable_thinking": self.thinking.type != "disabled"}
        variables = request.template_kwargs | thinking | (self.chat_template_kwargs or {})
        return request.model_copy(update={"template_kwargs": variables})


class MessageBody(CountTokensBody):
    max_tokens: TokenLimitOrZero = Field(description="A ceiling. 0 only fills the prefix cache.")

    def options(self) -> dict[str, Any]:
        return {"max_tokens": self.max_tokens, "stop": self.stop or []}

    def needs(self) -> frozenset[str]:
        return super().needs() | ({"stop_string"} if self.stop else set())
