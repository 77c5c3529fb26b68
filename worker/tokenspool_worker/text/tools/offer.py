"""Which tools a job offers, and the grammars that their calls follow."""

from typing import Any

from tokenspool_shared.grammars import check_grammar
from tokenspool_shared.models import ModelInfo
from tokenspool_shared.requests import GenerateRequest, Grammar, Tool
from tokenspool_worker.text.closed_schema import closed
from tokenspool_worker.text.sampling import require_capability
from tokenspool_worker.text.tools.formats import SYNTAXES, StrictCalls, Syntax, ToolUse, native_format

Schema = dict[str, Any]

# A small model that is made to call tools may otherwise repeat itself until the context is full.
_MOST_FORCED_CALLS = 16
_HOLDS_DATA = ("const", "enum", "default", "examples")
_HOLDS_NAMED_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions", "dependentSchemas")
_ADMITS_MORE_PROPERTIES = {"additionalProperties", "patternProperties", "allOf", "anyOf", "oneOf", "$ref"}


def offered_tools(request: GenerateRequest) -> list[Tool]:
    return [] if request.tool_choice == "none" else request.tools


def forces_list(request: GenerateRequest) -> bool:
    """Whether the answer must be a list of calls rather than one call."""
    return request.tool_choice == "required" and request.parallel_tool_calls and request.forced_tool is None


def plan_tools(
    request: GenerateRequest, template: str | None, info: ModelInfo
) -> tuple[ToolUse | None, Grammar | None]:
    """How to read the output for calls, and the grammar that the output must follow."""
    tools = _callable_tools(request)
    if not tools:
        return None, request.grammar
    names, parallel = [tool.name for tool in tools], request.parallel_tool_calls
    if request.tool_choice == "required":
        calls, definitions = _call_schemas(tools)
        schema: Schema = {"anyOf": calls}
        if forces_list(request):
            schema = {"type": "array", "items": schema, "minItems": 1, "maxItems": _MOST_FORCED_CALLS}
    elif request.grammar is None:
        tool_format = native_format(template) or "hermes"
        strict = None
        if any(tool.strict for tool in tools):
            require_capability(info, "json_schema", "strict")
            streamed = "resume_grammar" in info.capabilities
            strict = _strict_calls(list(map(_loosened, tools)), SYNTAXES[tool_format], streamed=streamed)
        return ToolUse(format=tool_format, names=names, parallel=parallel, strict=strict), None
    else:
        assert request.grammar.json_schema is not None
        calls, definitions = _call_schemas(tools)
        definitions["answer"] = _moved(request.grammar.json_schema, "#/$defs/answer")
        schema = {"anyOf": [*calls, {"$ref": "#/$defs/answer"}]}
    grammar = Grammar(json_schema=schema | {"$defs": definitions})
    check_grammar(grammar, "tools")
    if "answer" in definitions and _may_pass_for_a_call(closed(schema | {"$defs": definitions})["$defs"]["answer"]):
        # The answer's schema would let a wrong call through, so a call is written again under its own.
        strict = _strict_calls(tools, SYNTAXES["json"], streamed=True)
        return ToolUse(format="json", names=names, parallel=False, strict=strict), grammar
    return ToolUse(format="json", names=names, parallel=parallel), grammar


def _may_pass_for_a_call(answer: Schema) -> bool:
    lists_all = answer.get("additionalProperties") is False and "patternProperties" not in answer
    listed = answer.get("properties", {})
    return answer.get("type") != "object" or not lists_all or "arguments" in listed or "parameters" in listed


def _callable_tools(request: GenerateRequest) -> list[Tool]:
    forced = request.forced_tool if request.tool_choice == "required" else None
    return [tool for tool in offered_tools(request) if forced in (None, tool.name)]


def _loosened(tool: Tool) -> Tool:
    """Beside a strict tool, another takes any object: its schema need not be one that can be enforced."""
    return tool if tool.strict else tool.model_copy(update={"parameters": {"type": "object"}})


def _strict_calls(tools: list[Tool], syntax: Syntax, *, streamed: bool) -> StrictCalls:
    calls, definitions = _call_schemas(tools, syntax.arguments_key)
    call = Grammar(json_schema=closed({"anyOf": calls, "$defs": definitions}))
    check_grammar(call, "tools")
    named = [tool for tool in tools if tool.strict and syntax.name_ends]
    return StrictCalls(
        call=call,
        arguments={tool.name: Grammar(json_schema=closed(_arguments_schema(tool))) for tool in named},
        streamed=streamed,
    )


def _call_schemas(tools: list[Tool], arguments_key: str = "arguments") -> tuple[list[Schema], Schema]:
    """One schema for each tool's call, and the definitions that they refer to. The name comes first, to be streamed."""
    calls, definitions = [], {}
    for index, tool in enumerate(tools):
        place = f"#/$defs/tool{index}"
        definitions[f"tool{index}"] = _moved(_arguments_schema(tool), place)
        properties = {"name": {"const": tool.name}, arguments_key: {"$ref": place}}
        calls.append(
            {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}
        )
    return calls, definitions


def _arguments_schema(tool: Tool) -> Schema:
    """A function takes only the arguments that it lists, unless its schema says otherwise."""
    schema: Schema = {"type": "object"} | (tool.parameters or {"properties": {}})
    listed, required = schema.get("properties"), schema.get("required", [])
    lists_all = isinstance(listed, dict) and isinstance(required, list) and all(str(key) in listed for key in required)
    if lists_all and _ADMITS_MORE_PROPERTIES.isdisjoint(schema):
        schema["additionalProperties"] = False
    return schema


def _moved(schema: Schema, place: str) -> Schema:
    """A root schema as it must read at `place` inside another."""
    moved = _repointed(schema, place, str(schema.get("$id", "")).removesuffix("#"))
    return {key: value for key, value in moved.items() if key not in ("$id", "$schema")}


def _repointed(node: Any, place: str, root_id: str) -> Any:
    if isinstance(node, list):
        return [_repointed(each, place, root_id) for each in node]
    if not isinstance(node, dict):
        return node
    result = dict(node)
    for key, value in node.items():
        if key == "$ref" and isinstance(value, str):
            document, _, pointer = value.partition("#")
            if document in ("", root_id) and pointer[:1] in ("", "/"):
                result[key] = place + pointer
        elif key in _HOLDS_NAMED_SCHEMAS and isinstance(value, dict):
            result[key] = {name: _repointed(each, place, root_id) for name, each in value.items()}
        elif key not in _HOLDS_DATA:
            result[key] = _repointed(value, place, root_id)
    return result
