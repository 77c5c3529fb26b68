"""The body of OpenAI's chat completions."""

from typing import Any, Literal

import orjson
from pydantic import AliasChoices, Field

from tokenspool_api.dialects.body import Body, Items
from tokenspool_api.dialects.content import Content, missing, text_of
from tokenspool_api.dialects.conversation import ConversationBody, Effort, Name
from tokenspool_api.dialects.refused import REFUSED_IN_CHAT
from tokenspool_api.dialects.sampling import Alternatives, Count
from tokenspool_shared.errors import Refusal
from tokenspool_shared.outputs import ToolCall
from tokenspool_shared.requests import GenerateRequest, Message
from tokenspool_shared.settings.limits import LimitSettings

_ROLES = {"developer": "system", "function": "tool"}


class FunctionCall(Body):
    name: Name
    arguments: str | dict[str, Any] = Field("{}", validation_alias=AliasChoices("arguments", "parameters"))

    def with_id(self, call_id: str) -> ToolCall:
        arguments = self.arguments if isinstance(self.arguments, str) else orjson.dumps(self.arguments).decode()
        return ToolCall(id=call_id, name=self.name, arguments=arguments)


class ChatToolCall(Body):
    id: str | None = None
    type: Literal["function"] = "function"
    function: FunctionCall


class ChatMessage(Body):
    path = "messages[]."
    refused = {"audio": (), "images": ([],)}

    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Content | None = None
    name: str | None = None
    refusal: str | None = None
    reasoning: str | None = Field(None, validation_alias=AliasChoices("reasoning", "reasoning_content"))
    tool_calls: Items[ChatToolCall] | None = None
    function_call: FunctionCall | None = None
    tool_call_id: str | None = None

    def translate(self, index: int) -> Message:
        param = f"messages[{index}].content"
        if self.content is None and self.role not in ("assistant", "function"):
            raise missing(param)
        calls = [
            call.function.with_id(call.id or f"call_{index}_{place}")
            for place, call in enumerate(self.tool_calls or ())
        ]
        if self.function_call:
            calls.append(self.function_call.with_id(f"call_{index}"))
        return Message(
            role=_ROLES.get(self.role, self.role),
            content=text_of(self.content or self.refusal or "", param),
            name=self.name,
            reasoning=self.reasoning,
            tool_calls=calls or None,
            tool_call_id=f"call_{index - 1}" if self.role == "function" else self.tool_call_id,
        )


class ChatBody(ConversationBody):
    dialect = "chat"
    refused = REFUSED_IN_CHAT

    messages: Items[ChatMessage] = Field(min_length=1)
    max_completion_tokens: Count | None = Field(None, description="Without it, the answer may fill the context.")
    max_tokens: Count | None = Field(None, description="The older name of `max_completion_tokens`.")
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    reasoning_effort: Effort | None = Field(None, description="Goes to the chat template; `none` turns thinking off.")
    functions: Items[dict[str, Any]] | None = Field(None, description="The older spelling of `tools`.")

    @classmethod
    def respell(cls, fields: dict[str, Any]) -> dict[str, Any]:
        if fields.get("functions"):
            if fields.get("tools"):
                raise Refusal("invalid_value", "Send `tools` or `functions`, not both.", param="functions")
            fields |= {"tools": fields["functions"], "parallel_tool_calls": False}
        if "function_call" in fields:
            fields.setdefault("tool_choice", fields["function_call"])
        return super().respell(fields)

    async def to_request(self, limits: LimitSettings) -> GenerateRequest:
        if self.top_logprobs and not self.logprobs:
            raise Refusal("invalid_value", "`top_logprobs` needs `logprobs` to be true.", param="top_logprobs")
        messages = [message.translate(index) for index, message in enumerate(self.messages)]
        logprobs = self.top_logprobs if self.logprobs else None
        max_tokens = self.max_completion_tokens or self.max_tokens
        return await self.conversation(limits, messages, max_tokens, logprobs, self.reasoning_effort)

    def options(self) -> dict[str, Any]:
        return {"functions": True} if self.functions else {}
