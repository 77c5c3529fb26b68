"""Schemas as zod and pydantic write them: what they become, and what a real model then writes."""

import json
import uuid
from decimal import Decimal
from enum import Enum
from typing import Annotated, Literal

import jsonschema
import pytest
from pydantic import UUID4, BaseModel, Field, SecretStr

from tests.api.batches.batching import Batches
from tests.api.dialects.clients import say, user
from tokenspool_api.dialects.schemas import enforceable_schema
from tokenspool_shared.errors import Refusal

TEXT, FLAG = {"type": "string", "maxLength": 6}, {"type": "boolean"}


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def named(names):
    return {"type": "object", "propertyNames": names, "additionalProperties": FLAG}


class Colour(Enum):
    RED = "red"
    BLUE = "blue"


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    purrs: bool = True


class Dog(BaseModel):
    kind: Literal["dog"] = "dog"
    barks: bool = True


class Home(BaseModel):
    pet: Annotated[Cat | Dog, Field(discriminator="kind")]
    lamps: dict[Colour, bool]
    id: UUID4


class Bill(BaseModel):
    amount: Decimal
    secret: SecretStr
    labels: set[int]


HOME = {"pet": {"kind": "dog"}, "lamps": {"red": True}, "id": "9b1deb4d-3b7d-4bad-9bdd-2b0d7b3dcb6d"}
OPTIONAL = {"anyOf": [{"not": {}}, FLAG]}
LOOKAHEAD = {"type": "string", "pattern": r"^(?!\.)(?!.*([.]{2}|\)))[a-c.]{1,4}$"}
OVERLAPPING = {"oneOf": [{"type": "integer"}, {"type": "number", "minimum": 5}]}


@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        (named({"type": "string"}), {"any": True}, [{"any": 1}]),
        (named({"type": "string", "enum": ["a", "b"]}), {"b": True}, [{"c": True}, {"a": 1}]),
        (named({"const": "a"}), {"a": True}, [{"b": True}]),
        (named({"pattern": "^x"}), {"xy": True}, [{"y": True}, {"x": 1}]),
        (record(a=OPTIONAL, b={"$ref": "#/properties/a/anyOf/1"}), {"a": True, "b": False}, [{"a": 1, "b": True}]),
        ({"type": "array", "uniqueItems": False}, [1, 1], [1]),
        ({"type": "object", "properties": {"a": FLAG}, "unevaluatedProperties": False}, {"a": True}, [{"b": 1}]),
        (
            record(propertyNames=OPTIONAL, format={"const": {"not": {}}}),
            {"propertyNames": True, "format": {"not": {}}},
            [{}],
        ),
        (
            Home.model_json_schema(),
            HOME,
            [HOME | {"pet": {}}, HOME | {"lamps": {"green": True}}, HOME | {"id": str(uuid.UUID(int=0))}],
        ),
    ],
)
def test_what_has_an_equivalent_is_rewritten(schema, valid, invalid):
    before = json.dumps(schema)
    rewritten, unenforced = enforceable_schema(schema, "schema")
    assert (unenforced, json.dumps(schema)) == (set(), before)
    admitted = list(map(jsonschema.Draft202012Validator(rewritten).is_valid, [valid, *invalid]))
    assert admitted == [True] + [False] * len(invalid)


@pytest.mark.parametrize(
    ("schema", "keywords"),
    [
        (LOOKAHEAD, {"pattern"}),
        ({"type": "string", "pattern": r"^(a)\1$"}, {"pattern"}),
        (named({"minLength": 2}), {"propertyNames"}),
        ({"type": "string", "not": {"const": "a"}, "format": "cuid"}, {"not", "format"}),
        ({"type": "number", "maximum": 1.7976931348623157e308}, {"maximum"}),
        ({"type": "object", "properties": {"a": FLAG, "b": FLAG, "c": FLAG}, "maxProperties": 2}, {"maxProperties"}),
        ({"if": FLAG, "then": {"const": True}}, {"if", "then"}),
        (record(a={"type": "array", "items": FLAG, "uniqueItems": True}, b=OPTIONAL), {"uniqueItems"}),
    ],
)
def test_what_has_none_is_named_and_still_shown_to_the_model(schema, keywords):
    rewritten, unenforced = enforceable_schema(schema, "schema")
    assert unenforced == keywords
    assert all(rf"\"{keyword}\": " in json.dumps(rewritten) for keyword in keywords)
    assert enforceable_schema(rewritten, "schema") == (rewritten, set())


def test_the_rest_of_a_pattern_holds_without_its_lookaheads():
    assert enforceable_schema(LOOKAHEAD, "schema")[0]["pattern"] == "^[a-c.]{1,4}$"
    assert enforceable_schema(Bill.model_json_schema(), "schema")[1] >= {"format", "uniqueItems"}


def test_an_overlapping_one_of_becomes_any_of_and_keeps_its_references():
    schema = record(oneOf=OVERLAPPING, b={"$ref": "#/properties/oneOf/oneOf/0"})
    expected = record(oneOf={"anyOf": OVERLAPPING["oneOf"]}, b={"$ref": "#/properties/oneOf/anyOf/0"})
    assert enforceable_schema(schema, "schema") == (expected, {"oneOf"})


@pytest.mark.parametrize(
    "schema",
    [{"not": {}}, {"type": "strng", "uniqueItems": True}, {"pattern": "("}, {"type": "integer", "minimum": "1"}],
)
def test_a_schema_that_is_invalid_or_admits_nothing_is_still_refused(schema):
    with pytest.raises(Refusal, match="cannot be enforced"):
        enforceable_schema(schema, "schema")


LOOSE = record(a=LOOKAHEAD, b={"type": "array", "uniqueItems": True})
ANSWER = '{"a": "b", "b": []}'
CHAT = {"messages": user(say(ANSWER)), "max_tokens": 1}
FORMAT = {"type": "json_schema", "name": "x", "schema": LOOSE}
TOOL = {"type": "function", "name": "f", "parameters": LOOSE}


@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("/v1/chat/completions", CHAT | {"response_format": FORMAT}),
        ("/v1/chat/completions", CHAT | {"response_format": FORMAT, "stream": True}),
        ("/v1/chat/completions", CHAT | {"tools": [TOOL | {"strict": True}]}),
        ("/v1/jobs", CHAT | {"tools": [TOOL], "tool_choice": "required"}),
        ("/v1/completions", {"prompt": "a", "guided_json": LOOSE}),
        ("/v1/responses", {"input": "a", "max_output_tokens": 1, "text": {"format": FORMAT}, "background": True}),
        ("/v1/messages", CHAT | {"output_config": {"format": FORMAT}}),
        ("/generate", {"inputs": say(ANSWER), "parameters": {"grammar": {"type": "json", "value": LOOSE}}}),
    ],
)
def test_every_route_names_what_is_unenforced(scripted, route, body):
    response = scripted.http.post(route, json=body)
    assert response.is_success, response.text
    assert response.headers["X-Unenforced-Keywords"] == "pattern, uniqueItems"


@pytest.mark.parametrize("change", [{"tools": [TOOL]}, {"json_schema": Home.model_json_schema()}])
def test_there_is_no_header_where_nothing_that_was_to_be_enforced_is_lost(scripted, change):
    response = scripted.http.post("/v1/chat/completions", json=CHAT | change)
    assert (response.status_code, response.headers.get("X-Unenforced-Keywords")) == (200, None)


def test_a_real_model_writes_what_the_original_schemas_admit(real):
    zod = record(maybe=OPTIONAL, flags=named({"type": "string", "enum": ["a", "b"]}))
    schemas, asked = {"pydantic": Home.model_json_schema(), "zod": zod}, {"messages": user("Fill it in."), "seed": 1}
    forced = {"tools": [TOOL | {"parameters": zod}], "tool_choice": {"type": "function", "name": "f"}}
    bodies = {
        name: {"json_schema": schema, "response_format": {"type": "json_object"}} for name, schema in schemas.items()
    }
    lines = [{"custom_id": name, "body": asked | body} for name, body in (bodies | {"call": forced}).items()]
    batches = Batches(real)
    answers = batches.results(batches.run(lines, endpoint="/v1/chat/completions", defaults={"max_tokens": 300}))
    messages = {name: answer["response"]["body"]["choices"][0]["message"] for name, answer in answers.items()}
    Home.model_validate_json(messages["pydantic"]["content"])
    jsonschema.validate(json.loads(messages["zod"]["content"]), zod)
    jsonschema.validate(json.loads(messages["call"]["tool_calls"][0]["function"]["arguments"]), zod)
