"""Schemas as pydantic and zod write them, in each way of writing a call's values."""

import pytest

from tests.support.byte_tokenizer import END_ID
from tests.worker.text.scripts import Model
from tests.worker.text.templates import calls_of, job_for, own_turn
from tokenspool_worker.engines.interface import Update

CAT = {"type": "object", "properties": {"pet": {"const": "cat"}, "age": {"type": "integer"}}, "required": ["pet"]}
DOG = {"type": "object", "properties": {"pet": {"const": "dog"}}, "required": ["pet"]}


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3_coder", "gemma4", "olmo3_instruct"])
@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        ({"oneOf": [CAT, DOG]}, {"age": 2, "pet": "cat"}, {"age": 2, "pet": "eel"}),
        ({"allOf": [{"$ref": "#/$defs/Unit"}], "description": "A unit."}, "km", "au"),
        ({"type": "string", "anyOf": [{"const": "a"}, {"const": "b"}]}, "a", "c"),
        ({"type": "integer", "$ref": "#/$defs/Number"}, 2, 2.5),
        ({"enum": [f"Zone/City{number}" for number in range(1000)]}, "Zone/City999", "Zone/City1000"),
        ({"enum": list(range(1000))}, 999, 1000),
        ({"type": "object", "additionalProperties": {"type": "integer"}}, {"max-age": 1, "404": 2}, {"a": []}),
    ],
    ids=["oneOf", "allOf", "anyOf", "$ref", "strings", "numbers", "keys"],
)
def test_a_valid_value_stands_and_an_invalid_one_is_withdrawn(name, schema, valid, invalid):
    shared = {"Unit": {"enum": ["km", "mi"]}, "Number": {"type": "number"}}
    tool = {"name": "f", "strict": True, "parameters": {"properties": {"x": schema}, "$defs": shared}}
    job = job_for(name, tools=[tool], info={"context": 100_000})
    model = Model(job, own_turn(name, job, calls=[("f", {"x": valid})]))
    assert (calls_of(model.run()[1]), len(model.sequences)) == ([("f", {"x": valid})], 1)

    [sequence] = (generation := job.start()).sequences(1, "")
    wrong = job.tokenizer.encode(own_turn(name, job, calls=[("f", {"x": invalid})]))
    generation.feed(Update(sequence.id, [*wrong, END_ID]))
    assert generation.follow_up(sequence.id).grammar
