"""Rewrites a JSON schema, as zod or pydantic writes it, into one that a grammar can enforce.

A keyword is replaced by its equivalent where it has one. Any other that a grammar cannot hold moves into the
`description`, where the model still reads it. What is no valid schema is left for the check that refuses it.
"""

import json
import re
from collections.abc import Callable, Iterator
from copy import deepcopy
from typing import Any
from urllib.parse import unquote

from tokenspool_shared.grammars import check_grammar, grammar_fault, size_fault
from tokenspool_shared.requests import Grammar

Schema = dict[str, Any]

_HOLDS_NAMED_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
_HOLDS_SCHEMAS = ("items", "prefixItems", "additionalItems", "additionalProperties", "anyOf", "allOf", "oneOf")
_NEVER_ENFORCED = (
    *("not", "if", "then", "else", "uniqueItems", "contains", "minContains", "maxContains", "unevaluatedItems"),
    *("propertyNames", "unevaluatedProperties", "dependencies", "dependentRequired", "dependentSchemas"),
)
# These are enforced with most values, but not with all.
_NUMERIC = (
    "minimum",
    "maximum",
    "exclusiveMinimum",
    "exclusiveMaximum",
    "multipleOf",
    "minProperties",
    "maxProperties",
)
_ANNOTATIONS = {"title", "description"}
_REGEX_PIECE = re.compile(r"\\.|\[(?:\\.|[^\]\\])*\]?|\(\?<?[=!]|.", re.DOTALL)


def enforceable_schema(schema: Schema, param: str) -> tuple[Schema, set[str]]:
    """A schema that can be enforced, and the keywords of `schema` that it leaves unenforced; or a `Refusal`."""
    unenforced: set[str] = set()
    if not size_fault(schema):
        schema = deepcopy(schema)
        for node in list(_subschemas(schema)):
            _require_tags(node, schema)
        _rename_one_of(schema, lambda node: "discriminator" in node)
        if not _fault(schema):
            return schema, unenforced
        for node in list(_subschemas(schema)):
            _replace_equivalents(node, schema)
            unenforced.update(_relax(node))
        if "oneOf" in (_fault(schema) or ""):
            _rename_one_of(schema, lambda _: True)
            unenforced.add("oneOf")
    check_grammar(Grammar(json_schema=schema), param)
    return schema, unenforced


def _fault(schema: Schema) -> str | None:
    return size_fault(schema) or grammar_fault(Grammar(json_schema=schema))


def _subschemas(node: Any) -> Iterator[Schema]:
    if isinstance(node, dict):
        yield node
        for keyword, value in node.items():
            if keyword in _HOLDS_NAMED_SCHEMAS and isinstance(value, dict):
                children = list(value.values())
            else:
                children = [] if keyword not in _HOLDS_SCHEMAS else value if isinstance(value, list) else [value]
            for child in children:
                yield from _subschemas(child)


def _places(reference: Any, root: Schema) -> Iterator[Any]:
    """What each step of a pointer into `root` leads to, from `root` itself on."""
    node: Any = root
    if isinstance(reference, str) and reference.partition("/")[0] == "#":
        yield node
        for step in unquote(reference).split("/")[1:]:
            named = {str(index): item for index, item in enumerate(node)} if isinstance(node, list) else node
            yield (node := named.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(named, dict) else None)


def _resolved(node: Any, root: Schema) -> Any:
    return [node, *_places(node.get("$ref"), root)][-1] if isinstance(node, dict) else node


def _require_tags(node: Schema, root: Schema) -> None:
    """A discriminator's property tells the branches apart only where it is there, and a default makes it optional."""
    match node:
        case {"discriminator": {"propertyName": str(tag)}, "oneOf": list(branches)}:
            for branch in branches:
                match target := _resolved(branch, root):
                    case {"properties": dict(listed)} if tag in listed:
                        required = target.setdefault("required", [])
                        if isinstance(required, list) and tag not in required:
                            required.append(tag)


def _rename_one_of(root: Schema, chosen: Callable[[Schema], bool]) -> None:
    """Turn the `oneOf` of some subschemas into `anyOf`, and keep the references that lead through it."""
    nodes = list(_subschemas(root))
    renamed = {id(node): node for node in nodes if "oneOf" in node and "anyOf" not in node and chosen(node)}
    pointers = {}
    for node in nodes:
        if isinstance(reference := node.get("$ref"), str) and "/oneOf/" in reference and reference.startswith("#/"):
            steps = zip(_places(reference, root), reference.split("/")[1:], strict=False)
            pointers[id(node)] = "#/" + "/".join(
                "anyOf" if step == "oneOf" and id(place) in renamed else step for place, step in steps
            )
    for node in nodes:
        if id(node) in pointers:
            node["$ref"] = pointers[id(node)]
        if id(node) in renamed:
            node["anyOf"] = node.pop("oneOf")


def _replace_equivalents(node: Schema, root: Schema) -> None:
    if node.get("not") in ({}, True):
        # zod's way to say that there is no value. Its place in an `anyOf` stays, since references count places.
        node.clear()
        node["anyOf"] = [False]
    for keyword, asks_nothing in (("not", False), ("uniqueItems", False), ("unevaluatedProperties", True)):
        if node.get(keyword) is asks_nothing:
            del node[keyword]
    if "unevaluatedProperties" in node and node.keys().isdisjoint({"$ref", "allOf", "anyOf", "oneOf", "if"}):
        node.setdefault("additionalProperties", node.pop("unevaluatedProperties"))
    if "propertyNames" in node and _restrict_names(node, _resolved(node["propertyNames"], root)):
        del node["propertyNames"]
    if node.get("format") == "url":
        node["format"] = "uri"
    elif (uuid := re.fullmatch("uuid([1-8])", str(node.get("format")))) and "pattern" not in node:
        node |= {"format": "uuid", "pattern": f"^.{{14}}{uuid[1]}...-[89abAB]"}


def _restrict_names(node: Schema, names: Any) -> bool:
    """Say with other keywords which names an object's properties may have. False where they cannot say it."""
    if not isinstance(names, dict):
        return names is True
    rules = {
        key: value for key, value in names.items() if key not in _ANNOTATIONS and (key, value) != ("type", "string")
    }
    if not rules:
        return True
    if len(rules) > 1 or node.get("properties") or "patternProperties" in node:
        return False
    values = node.get("additionalProperties", {})
    match rules:
        case {"enum": list(allowed)}:
            node["properties"] = {name: values for name in allowed if isinstance(name, str)}
        case {"const": str(name)}:
            node["properties"] = {name: values}
        case {"pattern": str(pattern)} if not _fault({"patternProperties": {pattern: {}}}):
            node["patternProperties"] = {pattern: values}
        case _:
            return False
    node["additionalProperties"] = False
    return True


def _relax(node: Schema) -> list[str]:
    """Move what cannot be enforced into the description, and give its keywords."""
    moved = {keyword: node.pop(keyword) for keyword in _NEVER_ENFORCED if keyword in node}
    if isinstance(node.get("format"), str) and _fails_alone(node, "format"):
        moved["format"] = node.pop("format")
    for keyword in _NUMERIC:
        if type(node.get(keyword)) in (int, float) and _fails_alone(node, keyword):
            moved[keyword] = node.pop(keyword)
    if isinstance(node.get("pattern"), str) and re.search("look-?around|backref", _fails_alone(node, "pattern") or ""):
        moved["pattern"] = node["pattern"]
        node["pattern"] = _without_assertions(node["pattern"])
        if _fails_alone(node, "pattern"):
            del node["pattern"]
    if moved:
        node["description"] = f"{node.get('description', '')} {json.dumps(moved, ensure_ascii=False)}".lstrip()
    return list(moved)


def _fails_alone(node: Schema, keyword: str) -> str | None:
    """A keyword's fault, with no more around it than what decides whether it can be enforced."""
    around: Schema = {name: node[name] for name in ("type", "required") if name in node}
    if isinstance(node.get("properties"), dict):
        around["properties"] = dict.fromkeys(node["properties"], True)
    fault = _fault(around | {keyword: node[keyword]})
    return None if fault is None or "Unsatisfiable" in fault else fault


def _without_assertions(pattern: str) -> str:
    """A pattern without its lookarounds and word boundaries. It matches all that it did, and more."""
    kept, depth = [], 0
    for piece in _REGEX_PIECE.findall(pattern):
        if depth:
            depth += piece.startswith("(") - (piece == ")")
        elif piece.startswith("(?"):
            depth = 1
        elif piece not in (r"\b", r"\B"):
            kept.append(piece)
    return "".join(kept)
