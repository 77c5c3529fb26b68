import pytest

from tests.worker.text.scripts import make_job
from tokenspool_worker.text.tools.schemas import closed

OPEN = {"type": "object", "properties": {"a": {}}, "required": ["a"]}
CLOSED = OPEN | {"additionalProperties": False}


def test_a_plan_closes_every_object_that_lists_its_properties():
    def around(inner):
        return {"anyOf": [{"items": inner}, {"$ref": "#/$defs/x"}], "$defs": {"x": inner}}

    assert make_job(grammar={"json_schema": around(OPEN)}).plan.grammar.json_schema == around(CLOSED)


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "object"},
        {"type": "object", "properties": {}},
        OPEN | {"additionalProperties": True},
        OPEN | {"required": ["b"]},
        OPEN | {"minProperties": 2},
        {"const": OPEN},
        {"allOf": [OPEN, {"properties": {"b": {}}}]},
        {"anyOf": [OPEN], "required": ["b"]},
        {"$ref": "#/$defs/x", "properties": {"b": {}}, "$defs": {"x": OPEN}},
    ],
)
def test_a_schema_that_may_need_more_properties_is_left_alone(schema):
    assert closed(schema) == schema
