"""Every way to ask for structured output, and making a grammar enforceable before its job is accepted."""

import asyncio
from hashlib import sha256
from typing import Any, Literal, NamedTuple

import orjson
from pydantic import Field

from tokenspool_api.dialects.schemas import enforceable_schema
from tokenspool_api.http.bodies import Body, Items
from tokenspool_shared.errors import Refusal
from tokenspool_shared.grammars import check_grammar
from tokenspool_shared.requests import Grammar

Schema = dict[str, Any]
ANY_OBJECT: Schema = {"type": "object"}

_MOST_REMEMBERED = 1024
_LONGEST_REMEMBERED = 2**15
_ONLY_IN_A_SCHEMA = {"type", "properties", "items", "enum", "anyOf", "oneOf", "allOf", "$ref"}


class Enforceable(NamedTuple):
    """A grammar that can be enforced, and the keywords of the client's schema that it leaves unenforced."""

    grammar: Grammar
    unenforced: frozenset[str] = frozenset()


# By their digests, the grammars that passed, and what any of them became. A batch sends one schema with every line.
_remembered: dict[bytes, Enforceable | None] = {}


class Format(Body):
    """OpenAI's `response_format` and `text.format`, and TGI's `grammar`."""

    type: Literal["text", "json_object", "json_schema", "json", "regex"]
    json_schema: Schema | None = Field(None, description="Holds `schema`, or is the schema.")
    schema_: Schema | None = Field(None, alias="schema")
    value: Schema | str | None = Field(None, description="TGI's place for the schema or the regex.")
    name: str | None = None
    description: str | None = None
    strict: bool | None = Field(None, description="A schema is always enforced.")

    def grammar(self, param: str) -> Grammar | None:
        if self.type == "text":
            return None
        if self.type == "regex":
            if not isinstance(self.value, str):
                raise Refusal("invalid_value", f"`{param}.value` must be the regex, as a string.", param=param)
            return Grammar(regex=self.value)
        wrapper = self.json_schema or (self.value if self.type == "json_schema" else None)
        bare = self.json_schema if _ONLY_IN_A_SCHEMA & (self.json_schema or {}).keys() else None
        given = (self.schema_, wrapper.get("schema") if isinstance(wrapper, dict) else None, self.value, bare)
        schema = next((each for each in given if each is not None), ANY_OBJECT if self.type == "json_object" else None)
        if schema is None:
            raise Refusal("missing_parameter", f"`{param}` has the type {self.type}, but no `schema`.", param=param)
        return schema_grammar(schema, param)


class StructuredOutputs(Body):
    """vLLM's way to ask for structured output."""

    path = "structured_outputs."
    refused = {"grammar": (), "structural_tag": ()}

    json_: Schema | str | None = Field(None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: Items[str] | None = None

    def grammars(self) -> dict[str, Grammar]:
        found = grammars_among(self.path, json=self.json_, regex=self.regex, choice=self.choice)
        return found | ({f"{self.path}json_object": Grammar(json_schema=ANY_OBJECT)} if self.json_object else {})


def grammars_among(
    prefix: str, *, json: Schema | str | None, regex: str | None, choice: list[str] | None
) -> dict[str, Grammar]:
    """The grammars that were given, by the names of their parameters."""
    found = {}
    if json is not None:
        found[f"{prefix}json"] = schema_grammar(json, f"{prefix}json")
    if regex is not None:
        found[f"{prefix}regex"] = Grammar(regex=regex)
    if choice is not None:
        found[f"{prefix}choice"] = Grammar(choice=choice)
    return found


def schema_grammar(schema: Any, param: str) -> Grammar:
    """A schema's grammar. The schema may be a string of JSON."""
    try:
        grammar = Grammar(json_schema=orjson.loads(schema) if isinstance(schema, str) else schema)
        if grammar.json_schema is not None and grammar.to_json():
            return grammar
    except ValueError:
        pass
    raise Refusal("invalid_grammar", f"The schema in `{param}` must be a JSON object.", param=param)


def only_grammar(found: dict[str, Grammar]) -> tuple[Grammar, str] | None:
    """The one grammar that a body asks for, with its parameter. Beside a schema, `json_object` says nothing more."""
    schemas = [each for each in found.values() if each.json_schema not in (None, ANY_OBJECT)]
    distinct = {
        each.to_json(): (each, param)
        for param, each in found.items()
        if not (schemas and each.json_schema == ANY_OBJECT)
    }
    match list(distinct.values()):
        case [(_, other), *_, (_, param)]:
            raise Refusal(
                "invalid_value", f"`{param}` and `{other}` both shape the output. Send only one.", param=param
            )
    return next(iter(distinct.values()), None)


async def enforceable(grammar: Grammar, param: str) -> Enforceable:
    """The grammar that workers get for the one that a client sent, or a `Refusal`."""
    digest = sha256(grammar.to_json().encode()).digest()
    if digest not in _remembered:
        result = await asyncio.to_thread(_enforceable, grammar, param)
        if result.grammar != grammar and len(result.grammar.to_json()) > _LONGEST_REMEMBERED:
            return result
        if len(_remembered) >= _MOST_REMEMBERED:
            _remembered.clear()
        _remembered[digest] = None if result.grammar == grammar else result
    return _remembered[digest] or Enforceable(grammar)


def _enforceable(grammar: Grammar, param: str) -> Enforceable:
    if grammar.json_schema is None:
        check_grammar(grammar, param)
        return Enforceable(grammar)
    schema, unenforced = enforceable_schema(grammar.json_schema, param)
    return Enforceable(Grammar(json_schema=schema), frozenset(unenforced))
