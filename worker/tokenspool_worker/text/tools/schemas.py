"""JSON Schemas of tools: the types of their arguments, and the schemas that calls are held to."""

from collections.abc import Iterator, Mapping
from copy import deepcopy
from typing import Any
from urllib.parse import unquote

from tokenspool_shared.requests import Tool
from tokenspool_worker.text.tools.values import types_of_value

Schema = dict[str, Any]
ALL_TYPES = {"string", "number", "integer", "boolean", "null", "array", "object"}

_ALTERNATIVES = {"anyOf", "$ref"}
_INTERSECTIONS = {"allOf", "oneOf"}
_DECIDES_PROPERTIES = {"additionalProperties", "patternProperties", "minProperties", "const", "enum"}
_CONSTRAINS = _DECIDES_PROPERTIES | {"properties", "required", "items", "prefixItems"}
_HOLDS_DATA = ("const", "enum", "default", "examples")
_HOLDS_NAMED_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions", "dependentSchemas")
_ADMITS_MORE_PROPERTIES = {"additionalProperties", "patternProperties", "allOf", "anyOf", "oneOf", "$ref"}


def argument_types(schema: Schema) -> dict[str, set[str]]:
    """The types that each listed argument may have."""
    found: dict[str, set[str]] = {}
    for branch in _branches(schema, schema):
        listed = branch.get("properties")
        for name, node in listed.items() if isinstance(listed, dict) else ():
            found[name] = found.get(name, set()) | types_of(node, schema)
    return found


def types_of(node: Any, root: Schema) -> set[str]:
    """The types that a schema names. A schema that names none, or that cannot be read, has them all."""
    types: set[str] = set()
    for branch in _branches(node, root):
        named = branch.get("type", [])
        values = [branch["const"]] if "const" in branch else branch.get("enum")
        if named:
            types |= ALL_TYPES & set(map(str, named if isinstance(named, list) else [named]))
        elif isinstance(values, list):
            types = types.union(*map(types_of_value, values))
        if types and branch.get("nullable"):
            types.add("null")
    return types or ALL_TYPES


def _branches(node: Any, root: Schema) -> Iterator[Schema]:
    """A schema, and all that it reaches by references and combinations."""
    pending, seen = [node], set()
    while pending:
        node = pending.pop()
        if isinstance(node, dict) and id(node) not in seen:
            seen.add(id(node))
            yield node
            pending.append(resolve(node.get("$ref"), root))
            pending += [
                each for key in ("anyOf", "oneOf", "allOf") if type(node.get(key)) is list for each in node[key]
            ]


def resolve(reference: Any, root: Schema) -> Schema | None:
    """The schema that a JSON pointer into `root` names."""
    if not isinstance(reference, str) or reference.partition("/")[0] != "#":
        return None
    node: Any = root
    for step in unquote(reference).split("/")[1:]:
        node = node.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(node, dict) else None
    return node if isinstance(node, dict) else None


def arguments_schema(tool: Tool) -> Schema:
    """What an enforced call is held to. A function takes only the arguments that it lists, unless it says otherwise."""
    schema: Schema = {"type": "object"} | (tool.parameters or {"properties": {}})
    listed, required = schema.get("properties"), schema.get("required", [])
    lists_all = isinstance(listed, dict) and isinstance(required, list) and all(str(key) in listed for key in required)
    if lists_all and _ADMITS_MORE_PROPERTIES.isdisjoint(schema):
        schema["additionalProperties"] = False
    return closed(moved(schema, "#"))


def envelope_schema(schemas: Mapping[str, Schema], arguments_key: str = "arguments") -> Schema:
    """One call of any of these tools, as a JSON object whose name comes first."""
    calls, definitions = [], {}
    for index, (name, schema) in enumerate(schemas.items()):
        place = f"#/$defs/tool{index}"
        definitions[f"tool{index}"] = moved(schema, place)
        properties = {"name": {"const": name}, arguments_key: {"$ref": place}}
        calls.append(
            {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}
        )
    return {"anyOf": calls, "$defs": definitions}


def closed(schema: Schema) -> Schema:
    """The schema without unlisted properties, which a small model would invent until the context is full.

    Whatever the result admits, `schema` admits. Where two subschemas bind one value, nothing is changed.
    """
    result = deepcopy(schema)
    nodes = list(_subschemas(result))
    if any(map(_intersects, nodes)):
        return schema
    for node in nodes:
        listed, required = node.get("properties"), node.get("required", [])
        if not (listed and isinstance(listed, dict) and isinstance(required, list)):
            continue
        if _DECIDES_PROPERTIES.isdisjoint(node) and all(str(name) in listed for name in required):
            node["additionalProperties"] = False
    return result


def _intersects(node: Schema) -> bool:
    alternatives = _ALTERNATIVES & node.keys()
    return bool(_INTERSECTIONS & node.keys()) or len(alternatives) + bool(_CONSTRAINS & node.keys()) > 1


def _subschemas(node: Any) -> Iterator[Schema]:
    if not isinstance(node, dict):
        return
    yield node
    for keyword, value in node.items():
        if keyword in ("properties", "patternProperties", "$defs", "definitions") and isinstance(value, dict):
            children = list(value.values())
        elif keyword in ("items", "prefixItems", "additionalProperties", "anyOf"):
            children = value if isinstance(value, list) else [value]
        else:
            continue
        for child in children:
            yield from _subschemas(child)


def moved(schema: Schema, place: str) -> Schema:
    """A root schema as it must read at `place` inside another."""
    repointed = _repointed(schema, place, str(schema.get("$id", "")).removesuffix("#"))
    return {key: value for key, value in repointed.items() if key not in ("$id", "$schema")}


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
