"""Which tools a job offers, and the grammars that their calls follow."""

from typing import Any

from tokenspool_shared.grammars import check_grammar
from tokenspool_shared.models import ModelInfo
from tokenspool_shared.requests import GenerateRequest, Grammar, Tool
from tokenspool_worker.text.sampling import require_capability
from tokenspool_worker.text.tools.call_reader import ARGUMENT_KEYS
from tokenspool_worker.text.tools.formats import SYNTAXES, StrictCalls, Syntax, ToolFormat, ToolUse, native_format
from tokenspool_worker.text.tools.schemas import closed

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
    tool_format: ToolFormat = "json"
    grammar, strict, parallel = None, None, request.parallel_tool_calls
    if request.tool_choice == "required":
        grammar = _checked(_forced_schema(tools, as_list=forces_list(request)))
    elif request.grammar:
        assert request.grammar.json_schema is not None
        schema = _call_or_answer_schema(tools, request.grammar.json_schema)
        grammar = _checked(schema)
        if _may_pass_for_a_call(closed(schema)["$defs"]["answer"]):
            # The answer's schema would let a wrong call through, so a call is written again under its own.
            strict, parallel = _strict_calls(tools, SYNTAXES[tool_format], streamed=True), False
    else:
        tool_format = native_format(template) or "hermes"
        if any(tool.strict for tool in tools):
            require_capability(info, "json_schema", "strict")
            streamed = "resume_grammar" in info.capabilities
            strict = _strict_calls(list(map(_loosened, tools)), SYNTAXES[tool_format], streamed=streamed)
    return ToolUse(format=tool_format, names=[tool.name for tool in tools], parallel=parallel, strict=strict), grammar


def _checked(schema: Schema) -> Grammar:
    grammar = Grammar(json_schema=schema)
    check_grammar(grammar, "tools")
    return grammar


def _forced_schema(tools: list[Tool], *, as_list: bool) -> Schema:
    calls, definitions = _call_schemas(tools)
    schema: Schema = {"anyOf": calls}
    if as_list:
        schema = {"type": "array", "items": schema, "minItems": 1, "maxItems": _MOST_FORCED_CALLS}
    return schema | {"$defs": definitions}


def _call_or_answer_schema(tools: list[Tool], answer: Schema) -> Schema:
    calls, definitions = _call_schemas(tools)
    definitions["answer"] = _moved(answer, "#/$defs/answer")
    return {"anyOf": [*calls, {"$ref": "#/$defs/answer"}], "$defs": definitions}


def _may_pass_for_a_call(answer: Schema) -> bool:
    lists_all = answer.get("additionalProperties") is False and "patternProperties" not in answer
    lists_arguments = any(key in answer.get("properties", {}) for key in ARGUMENT_KEYS)
    return answer.get("type") != "object" or not lists_all or lists_arguments


def _callable_tools(request: GenerateRequest) -> list[Tool]:
    forced = request.forced_tool if request.tool_choice == "required" else None
    return [tool for tool in offered_tools(request) if forced in (None, tool.name)]


def _loosened(tool: Tool) -> Tool:
    """Beside a strict tool, another takes any object: its schema need not be one that can be enforced."""
    return tool if tool.strict else tool.model_copy(update={"parameters": {"type": "object"}})


def _strict_calls(tools: list[Tool], syntax: Syntax, *, streamed: bool) -> StrictCalls:
    calls, definitions = _call_schemas(tools, syntax.arguments_key)
    named = [tool for tool in tools if tool.strict and syntax.name_ends]
    return StrictCalls(
        call=_checked(closed({"anyOf": calls, "$defs": definitions})),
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
