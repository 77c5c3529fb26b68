"""What the bodies of conversations share: a message's content, tools, and the variables of the chat template."""

from typing import Annotated, Any, Literal

from pydantic import AliasChoices, Field

from tokenspool_api.dialects.formats import ANY_OBJECT, Schema, check_enforceable
from tokenspool_api.dialects.sampling import REFUSED_IN_SAMPLING, SamplingBody
from tokenspool_api.http.bodies import Body, Items, Unsupported, later_field, unsupported
from tokenspool_api.http.errors import missing
from tokenspool_shared.errors import Refusal
from tokenspool_shared.requests import GenerateRequest, Grammar, Message, Tool
from tokenspool_shared.settings.limits import LimitSettings

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Name = Annotated[str, Field(min_length=1, max_length=256)]

REFUSED_IN_CONVERSATION: Unsupported = {
    **REFUSED_IN_SAMPLING,
    "add_special_tokens": (False,),
    "chat_template": (),
    "documents": ([],),
    "echo": (False,),
    "include_reasoning": (True,),
    "mm_processor_kwargs": ({},),
    "suffix": ("",),
    "thinking_token_budget": (),
    "tool_prompt": (),
}

_TEXT_TYPES = ("text", "input_text", "output_text", "reasoning_text")


class Part(Body):
    type: str = "text"
    text: str | None = None
    refusal: str | None = None


Content = str | Items[str | Part]


def text_of(content: Content | None, param: str) -> str:
    """A message's text, with its parts joined by line breaks."""
    if content is None:
        raise missing(param)
    if isinstance(content, str):
        return content
    return "\n".join(_part_text(part, f"{param}[{index}]") for index, part in enumerate(content))


def _part_text(part: str | Part, param: str) -> str:
    if isinstance(part, str):
        return part
    field = "refusal" if part.type == "refusal" else "text"
    if field == "text" and part.type not in _TEXT_TYPES:
        message = f"`{param}` has the type {part.type[:80]!r}, but only text can be served. Leave that part out."
        raise Refusal("unsupported_content", message, param=param)
    return required(part.refusal if field == "refusal" else part.text, f"{param}.{field}")


def required(value: str | None, param: str) -> str:
    if value is None:
        raise missing(param)
    return value


class Function(Body):
    path = "tools[]."
    refused = {
        "allowed_callers": (["direct"], ["direct", "programmatic"], ["programmatic", "direct"]),
        "async": (False,),
        "defer_loading": (False,),
        "output_schema": (),
    }

    name: Name
    description: str | None = None
    parameters: Schema | None = Field(None, validation_alias=AliasChoices("parameters", "arguments"))
    strict: bool = Field(False, description="Enforce `parameters` under `auto` too. A forced call always follows them.")


class ToolSpec(Body):
    """Chat nests the function, and Responses lays its fields out here."""

    type: str = "function"
    function: Function | None = None

    @classmethod
    def normalize(cls, fields: dict[str, Any]) -> dict[str, Any]:
        if "strict" in fields and isinstance(fields.get("function"), dict):
            return fields | {"function": {"strict": fields["strict"]} | fields["function"]}
        return {"function": fields} | fields if "name" in fields else fields

    def checked(self, param: str) -> Function:
        if self.type != "function":
            raise unsupported(param, f"Its type is {self.type[:80]!r}, and only `function` tools are served.")
        if self.function is None:
            raise missing(f"{param}.function")
        return self.function


class ToolChoice(ToolSpec):
    """One named function, or with the type `allowed_tools` some of them."""

    mode: Literal["auto", "required"] = "auto"
    tools: Items[ToolSpec] | None = None

    @classmethod
    def normalize(cls, fields: dict[str, Any]) -> dict[str, Any]:
        nested = fields.get("allowed_tools")
        return super().normalize(fields | nested if isinstance(nested, dict) else fields)

    def names(self) -> list[str]:
        if self.type != "allowed_tools":
            return [self.checked("tool_choice").name]
        return [tool.checked("tool_choice").name for tool in self.tools or ()]


class PromptCacheOptions(Body):
    """Prefix caching is automatic, so the other options are hints."""

    path = "prompt_cache_options."
    refused = {"prewarm": (False,), "comparison_response_id": ()}


class ConversationBody(SamplingBody):
    tools: Items[ToolSpec] | None = None
    tool_choice: Literal["auto", "none", "required"] | ToolChoice = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] | None = Field(None, description="Variables for the chat template.")
    continue_final_message: bool = later_field(False, description="The answer goes on from the last message's text.")
    add_generation_prompt: bool | None = later_field(None, description="False only with `continue_final_message`.")
    prompt_cache_options: PromptCacheOptions | None = None

    def functions_offered(self) -> list[Function]:
        return [tool.checked(f"tools[{index}]") for index, tool in enumerate(self.tools or ())]

    async def conversation(
        self,
        limits: LimitSettings,
        messages: list[Message],
        max_tokens: int | None,
        logprobs: int | None,
        effort: Effort | None,
    ) -> GenerateRequest:
        thinking = {"reasoning_effort": effort, "enable_thinking": effort != "none"} if effort else {}
        request = await self.generation(
            limits,
            max_tokens,
            messages=messages,
            logprobs=logprobs,
            template_kwargs=thinking | (self.chat_template_kwargs or {}),
            parallel_tool_calls=self.parallel_tool_calls,
            continue_final_message=self.continue_final_message,
            **self._tool_fields(),
        )
        for tool in request.tools:
            if tool.parameters and _is_enforced(tool, request):
                if tool.parameters.get("type", "object") != "object":
                    message = f"In `tools`, the `parameters` of {tool.name!r} must have the `type` object."
                    raise Refusal("invalid_grammar", message, param="tools")
                await check_enforceable(Grammar(json_schema=ANY_OBJECT | tool.parameters), "tools")
        return request

    def _tool_fields(self) -> dict[str, Any]:
        tools: dict[str, Tool] = {}
        for function in self.functions_offered():
            if function.name in tools:
                message = f"`tools` has two functions named {function.name!r}. Rename one."
                raise Refusal("invalid_value", message, param="tools")
            tools[function.name] = Tool(
                name=function.name,
                description=function.description,
                parameters=function.parameters,
                strict=function.strict,
            )
        choice = self.tool_choice
        if isinstance(choice, str):
            return {"tools": list(tools.values()), "tool_choice": choice}
        names = dict.fromkeys(choice.names())
        if choice.type == "function":
            return {"tools": list(tools.values()), "tool_choice": "required", "forced_tool": next(iter(names))}
        for name in names.keys() - tools.keys():
            message = f"`tool_choice` allows the tool {name!r}, which `tools` does not have. Add it there."
            raise Refusal("invalid_value", message, param="tool_choice")
        return {"tools": [tools[name] for name in names], "tool_choice": choice.mode}


def _is_enforced(tool: Tool, request: GenerateRequest) -> bool:
    if request.tool_choice == "required":
        return request.forced_tool in (None, tool.name)
    return request.tool_choice == "auto" and (tool.strict or request.grammar is not None)
