"""Keeping a model to the properties that a schema lists.

JSON Schema admits more by default, and a small model invents them until the context is full.
"""

from collections.abc import Iterator
from copy import deepcopy
from typing import Any

Schema = dict[str, Any]

_ALTERNATIVES = {"anyOf", "$ref"}
_INTERSECTIONS = {"allOf", "oneOf"}
_DECIDES_PROPERTIES = {"additionalProperties", "patternProperties", "minProperties", "const", "enum"}
_CONSTRAINS = _DECIDES_PROPERTIES | {"properties", "required", "items", "prefixItems"}


def closed(schema: Schema) -> Schema:
    """Whatever the result admits, `schema` admits. Where two subschemas bind one value, nothing is changed."""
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
