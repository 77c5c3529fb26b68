"""What a request asks of a model's tool calls."""

from typing import Literal

from tokenspool_shared.frozen import Frozen
from tokenspool_shared.grammars import check_grammar
from tokenspool_shared.models import ModelInfo
from tokenspool_shared.requests import GenerateRequest, Grammar, Tool
from tokenspool_worker.text.sampling import require_capability
from tokenspool_worker.text.tools.schemas import Schema, arguments_schema, envelope_schema

# A small model that is made to call tools may otherwise repeat itself until the context is full.
_MOST_REQUIRED_CALLS = 16


class EagerGrammars(Frozen):
    """The JSON grammars of a format 1 plan, whose worker had every call written again as soon as it began."""

    # One whole call, of any tool on offer.
    call: Grammar
    # Where the name comes before the arguments: those of each strict tool.
    arguments: dict[str, Grammar] = {}
    streamed: bool = True


class CallRules(Frozen):
    """How one job's output is read for calls, and what they are held to."""

    # The tools that may be called.
    names: list[str]
    most: int | None = None
    required: bool = False
    # The tools whose arguments must follow their schemas. If there is one, every call must name one of `names`.
    enforced: list[str] = []
    # The engine takes a grammar for the model's own format. Any other writes a wrong call again in JSON.
    lark: bool = False
    # The engine can go on in mid-grammar. On any other, an enforced call is logged whole or not at all.
    streamed: bool = True
    # Where a call that lacks its format's markup is read. Only format 1 plans limit that.
    strays: Literal["anywhere", "at_start", "after_call"] = "anywhere"
    eager: EagerGrammars | None = None

    @property
    def enforces(self) -> bool:
        return bool(self.enforced or self.eager)

    def schemas(self, tools: list[Tool]) -> dict[str, Schema]:
        """What the arguments of each tool that may be called are held to."""
        return {
            tool.name: arguments_schema(tool) if tool.name in self.enforced else {"type": "object"}
            for tool in tools
            if tool.name in self.names
        }


def offered_tools(request: GenerateRequest) -> list[Tool]:
    return [] if request.tool_choice == "none" else request.tools


def plan_calls(request: GenerateRequest, info: ModelInfo) -> CallRules | None:
    """The rules for a request that offers tools, or a `Refusal` of what cannot be enforced."""
    required = request.tool_choice == "required"
    named = request.forced_tool if required else None
    tools = [tool for tool in offered_tools(request) if named in (None, tool.name)]
    if not tools:
        return None
    enforced = [tool.name for tool in tools if tool.strict or required or request.grammar]
    rules = CallRules(
        names=[tool.name for tool in tools],
        most=1 if named or not request.parallel_tool_calls else _MOST_REQUIRED_CALLS if required else None,
        required=required,
        enforced=enforced,
        lark="lark" in info.capabilities,
        streamed=not enforced or {"lark", "resume_grammar"} <= info.capabilities,
    )
    if enforced:
        param = "tool_choice" if required else "response_format" if request.grammar else "strict"
        require_capability(info, "json_schema", param)
        check_grammar(Grammar(json_schema=envelope_schema(rules.schemas(tools))), "tools")
    return rules
