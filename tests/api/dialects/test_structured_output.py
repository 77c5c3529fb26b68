"""Grammars on a real model, which left alone would follow none of them."""

import itertools
import json
import random

import jsonschema

from tests.api.dialects.clients import user
from tests.support.processes import wait_until
from tests.support.stack import SMALL_MODEL

SHORT = {"type": "string", "maxLength": 8}
FIELDS = [
    SHORT,
    {"type": "boolean"},
    {"type": "integer", "minimum": -20, "maximum": 300},
    {"type": "integer", "minimum": 0, "maximum": 99, "multipleOf": 7},
    {"type": "number", "minimum": 0, "maximum": 5, "multipleOf": 0.25},
    {"enum": ["red", "grün", "青", 'say "hi"', 3, None]},
    {"const": {"v": [1]}},
    {"type": "string", "pattern": "^[A-Z]{2}-[0-9]{2}$"},
    {"type": "string", "format": "date"},
    {"type": ["string", "null"], "minLength": 2, "maxLength": 4},
    {"anyOf": [{"type": "boolean"}, {"type": "array", "items": SHORT, "maxItems": 1}]},
    {"oneOf": [{"type": "null"}, SHORT]},
    {"allOf": [{"type": "integer", "minimum": 5}, {"maximum": 9}]},
    {"type": "array", "items": {"enum": [1, 2]}, "minItems": 1, "maxItems": 3},
    {"type": "array", "prefixItems": [{"type": "boolean"}, SHORT], "items": False, "minItems": 2},
    {"$ref": "#/$defs/point"},
]


def record(properties, required):
    return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}


def varied_schemas(count):
    point = record({"x": {"type": "integer", "minimum": 0, "maximum": 9}}, ["x"])
    pairs = random.Random(0).sample(list(itertools.permutations(FIELDS, 2)), count)
    return [
        record({"a": first, "b": second}, ["a", "b"] if number % 3 else ["a"]) | {"$defs": {"point": point}}
        for number, (first, second) in enumerate(pairs)
    ]


def test_200_of_200_outputs_are_valid_across_a_killed_worker(stack):
    options = {"engine": "transformers", "kv_cache_mb": 256, "wait": False}
    first = stack.worker(SMALL_MODEL, **options)
    api = stack.api(models=SMALL_MODEL)
    schemas = varied_schemas(200)
    jobs = [
        api.submit(
            messages=user("Fill in the record."),
            response_format={"type": "json_schema", "json_schema": {"name": "record", "schema": schema}},
            seed=seed,
            temperature=1,
            max_tokens=200,
        )
        for seed, schema in enumerate(schemas)
    ]

    def begun():
        running = api.http.get("/v1/jobs", params={"status": "running", "limit": 100}).json()["data"]
        return {job["id"]: job["text"] for job in running if job["text"]}

    first.wait_ready()
    wait_until(lambda: len(begun()) >= 8, timeout=240, what="eight answers are under way", interval=0.1)
    first.kill()
    cut = begun()
    stack.worker(SMALL_MODEL, **options).wait_ready()

    ended = [api.wait_job(job) for job in jobs]
    for job, schema in zip(ended, schemas, strict=True):
        assert job["result"]["choices"][0]["finish_reason"] == "stop", job
        jsonschema.validate(json.loads(job["text"]), schema, format_checker=jsonschema.FormatChecker())
    continued = [job for job in ended if job["id"] in cut and job["attempt"] > 1]
    assert continued
    assert all(job["text"].startswith(cut[job["id"]]) for job in continued)
