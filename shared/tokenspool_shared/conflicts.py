"""Options of a request that cannot go together, whatever the model."""

from tokenspool_shared.errors import Refusal
from tokenspool_shared.requests import GenerateRequest

_RESERVED_VARIABLES = ("messages", "tools")


def check_conflicts(request: GenerateRequest) -> None:
    if request.n < 1:
        raise Refusal("invalid_value", f"`n` is {request.n}, but must be 1 or more.", param="n")
    if request.best_of is not None and request.best_of < request.n:
        message = f"`best_of` is {request.best_of}, but must be at least `n`, which is {request.n}."
        raise Refusal("invalid_value", message, param="best_of")
    if request.suffix and request.messages is not None:
        raise Refusal("unsupported_parameter", "`suffix` goes with `prompt`, not with `messages`.", param="suffix")
    if request.suffix and request.echo:
        raise Refusal("unsupported_parameter", "`echo` cannot go with `suffix`. Leave one out.", param="echo")
    if request.sampling.ignore_eos and (request.grammar or request.tool_choice == "required"):
        message = "`ignore_eos` cannot go with structured output, which ends with an end token. Leave it out."
        raise Refusal("unsupported_parameter", message, param="ignore_eos")
    for name in _RESERVED_VARIABLES:
        if name in request.template_kwargs:
            message = f"`chat_template_kwargs` cannot set `{name}`. Use the request's own `{name}`."
            raise Refusal("invalid_value", message, param="chat_template_kwargs")
    if request.tool_choice != "none":
        _check_tools(request)


def _check_tools(request: GenerateRequest) -> None:
    if request.tools and request.messages is None:
        raise Refusal("unsupported_parameter", "`tools` goes with `messages`, not with `prompt`.", param="tools")
    if request.tool_choice == "required":
        if not any(request.forced_tool in (None, tool.name) for tool in request.tools):
            wanted = "a tool" if request.forced_tool is None else f"the tool {request.forced_tool!r}"
            message = f"`tool_choice` asks for {wanted}, which `tools` does not have. Add it there."
            raise Refusal("invalid_value", message, param="tool_choice")
    elif request.tools and request.grammar and request.grammar.json_schema is None:
        message = "A regex or a choice leaves the model no way to call `tools`. Set `tool_choice` to `none`."
        raise Refusal("unsupported_parameter", message, param="tools")
