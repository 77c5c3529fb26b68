"""A request's grammar in llama.cpp's terms, which cover less than JSON Schema does."""

from collections.abc import Iterator
from typing import Any

from tokenspool_shared.errors import Refusal
from tokenspool_shared.requests import Grammar

# llama.cpp passes over these in silence, which would let the output break the schema.
_IGNORED = frozenset(
    {"not", "if", "contains", "uniqueItems", "multipleOf", "patternProperties", "propertyNames", "minProperties"}
    | {"maxProperties", "dependentRequired", "dependentSchemas"}
)
_BOUNDS = frozenset({"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"})
_FORMATS = ("date", "time", "date-time", "uuid")


def grammar_fields(grammar: Grammar) -> dict[str, Any]:
    if grammar.json_schema is not None:
        for keyword in _unenforced(grammar.json_schema):
            message = f"llama-server cannot enforce {keyword} in a JSON schema. Leave it out, or use another engine."
            raise Refusal("invalid_grammar", message, param="response_format")
        return {"json_schema": grammar.json_schema}
    if not grammar.choice:
        raise Refusal(
            "unsupported_parameter", "llama-server cannot enforce a regex. Use another engine.", param="regex"
        )
    literals = ("".join(f"\\U{ord(character):08X}" for character in choice) for choice in grammar.choice)
    return {"grammar": "root ::= " + " | ".join(f'"{literal}"' for literal in literals)}


def _unenforced(schema: Any) -> Iterator[str]:
    if not isinstance(schema, dict):
        return
    yield from (f"`{keyword}`" for keyword in sorted(_IGNORED & schema.keys()) if schema[keyword] is not False)
    if schema.get("type") not in ("integer", ["integer", "null"], ["null", "integer"]):
        yield from (f"`{keyword}` on anything but an integer" for keyword in sorted(_BOUNDS & schema.keys()))
    if "format" in schema and schema["format"] not in _FORMATS:
        yield f"the `format` {schema['format']!r}"
    # llama.cpp would fetch another document from the worker's network.
    if not str(schema.get("$ref", "#")).startswith("#"):
        yield "a `$ref` to another document"
    for keyword, value in schema.items():
        if keyword in ("properties", "$defs", "definitions") and isinstance(value, dict):
            children = list(value.values())
        elif keyword in ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf"):
            children = value if isinstance(value, list) else [value]
        else:
            continue
        for child in children:
            yield from _unenforced(child)
