"""What everyday clients send to Responses gets its right result, on the route and as a batch's line."""

import json

import pytest

from tests.api.batches.batching import Batches
from tests.api.dialects.clients import post, say, user
from tokenspool_shared.store.jobs.records import parse_request

ROUTE = "/v1/responses"
CONTEXT = 8192
SCHEMA = {"type": "object", "properties": {"code": {"type": "string", "description": "ISO country code"}}}
THOUGHT = {"type": "thinking", "thinking": "Hm."}
CALL = {"type": "function_call", "call_id": "a", "name": "f", "arguments": "{}"}
GO = {"input": "go", "max_output_tokens": 4, "seed": 1}


def replying(*content):
    return GO | {"input": [*user("a"), {"role": "assistant", "content": list(content)}, *user("b")]}


def answering(output):
    return GO | {"input": [*user("a"), CALL, {"type": "function_call_output", "call_id": "a", "output": output}]}


def formatted(**format):
    return {"input": say('{"code": "NO"}'), "text": {"format": format}}


# Pairs of bodies that must give the same prompt and the same answer.
ALIKE = {
    "a fixed limit": ({"input": say("a"), "max_output_tokens": 32000}, {"input": say("a")}),
    "truncation": ({"input": say("a"), "max_output_tokens": CONTEXT - 2, "truncation": "auto"}, {"input": say("a")}),
    "hints": (GO | {"prompt_cache_retention": "24h", "stream_options": {"include_obfuscation": True}}, GO),
    "vLLM's extras": (GO | {"priority": 5, "cache_salt": "s", "min_tokens": 1, "stop_token_ids": [1]}, GO),
    "a cut emoji": (GO | {"input": "a\ud83d"}, GO | {"input": "a\ufffd"}),
    "a null result": (answering(None), answering("")),
    "replayed thinking": (replying(THOUGHT, "c"), replying({"type": "reasoning", "text": "Hm."}, "c")),
    "a model's name": (GO | {"model": "Scripted:latest"}, GO),
    "mixed formats": (
        formatted(type="json_object", json_schema={"schema": SCHEMA}),
        formatted(type="json_schema", name="x", schema=SCHEMA),
    ),
}


def essence(response):
    usage = response["usage"]
    return response["output"][0]["content"], usage["input_tokens"], usage["output_tokens"]


def respond(api, body):
    """JSON with escapes, since a lone surrogate has no UTF-8."""
    return api.http.post(ROUTE, content=json.dumps(body)).raise_for_status().json()


@pytest.mark.parametrize("kind", ALIKE)
def test_a_request_is_answered_as_its_simple_form_is(scripted, kind):
    given, simple = ALIKE[kind]
    assert essence(respond(scripted, given)) == essence(respond(scripted, simple))


def test_a_batchs_lines_are_answered_alike(scripted):
    batches = Batches(scripted)
    lines = "\n".join(json.dumps({"custom_id": kind, "body": given}) for kind, (given, _) in ALIKE.items())
    results = batches.results(batches.run(lines.encode(), endpoint=ROUTE))
    assert {kind: essence(result["response"]["body"]) for kind, result in results.items()} == {
        kind: essence(respond(scripted, simple)) for kind, (_, simple) in ALIKE.items()
    }


def test_a_prefill_is_continued_and_a_chain_sees_it_as_one_turn(scripted):
    def tokens(items, **options):
        return post(scripted, f"{ROUTE}/input_tokens", input=items, **options)["input_tokens"]

    start = {"role": "assistant", "content": '{"name":'}
    first = post(scripted, ROUTE, input=[*user(say("1}")), start], continue_final_message=True)
    assert first["usage"]["input_tokens"] == tokens(say("1}")) + len(start["content"])
    whole = [*user(say("1}")), start | {"content": '{"name":1}'}, *user("more")]
    assert tokens("more", previous_response_id=first["id"]) == tokens(whole)


def test_a_schema_from_zod_is_accepted_and_what_is_unenforced_is_named(scripted):
    schema = SCHEMA | {"properties": {"code": {"type": "string", "pattern": "^(?!x)[A-Z]+$"}}}
    response = scripted.http.post(ROUTE, json=formatted(type="json_schema", name="x", schema=schema))
    assert (response.headers["X-Unenforced-Keywords"], response.json()["text"]["format"]["schema"]) == (
        "pattern",
        schema,
    )


def test_a_chain_keeps_both_parts_of_a_continued_thought(stack):
    worker, api = stack.worker(wait=False), stack.api()
    worker.wait_ready()
    start = {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "Let me"}]}
    first = post(api, ROUTE, input=[*user(say("<think>see</think>Yes")), start], continue_final_message=True)
    second = post(api, ROUTE, input="more", previous_response_id=first["id"])
    stored = stack.redis.client.hget(f"tokenspool:job-data:job_{second['id'].removeprefix('resp_')}", "request")
    assert parse_request(stored).messages[1].reasoning == "Let me" + "see"
