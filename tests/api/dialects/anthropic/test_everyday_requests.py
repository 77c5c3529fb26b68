"""What everyday clients send, and the other routes take, also works on Messages."""

import gzip
import json

import pytest

from tests.api.dialects.clients import MODEL, post, say, user

ROUTE = "/v1/messages"
BODY = {"model": MODEL, "max_tokens": 32000, "messages": user(say("Hi"))}


def said(message):
    return "".join(block["text"] for block in message["content"])


def test_a_limit_past_the_context_is_a_ceiling(scripted):
    message = post(scripted, ROUTE, **BODY | {"messages": user("x" * 8150)})
    assert message["stop_reason"] == "model_context_window_exceeded"
    assert message["usage"]["input_tokens"] + message["usage"]["output_tokens"] == 8192


@pytest.mark.parametrize(
    "change",
    [
        {"model": "Scripted:latest"},
        {"system": "A cut emoji: \ud83d"},
        {"messages": [{"role": "assistant", "content": "Welcome"}, *user("a"), *user(say("Hi"))]},
        {"tools": [{"type": "web_search_20250305", "name": "web_search"}]},
        {"priority": 5, "cache_salt": "s", "min_tokens": 1},
        {"truncate": {}},
    ],
    ids=lambda change: next(iter(change)),
)
def test_a_usual_variant_gets_the_same_answer(scripted, change):
    assert said(scripted.http.post(ROUTE, content=json.dumps(BODY | change)).raise_for_status().json()) == "Hi"


@pytest.mark.parametrize("path", ["/messages", "/v1/v1/messages?beta=true"])
def test_a_wrong_base_url_and_a_compressed_body_work(scripted, path):
    def send(body):
        content = gzip.compress(json.dumps(body).encode())
        return scripted.http.post(path, content=content, headers={"Content-Encoding": "gzip"}).json()

    assert (said(send(BODY)), send({})["type"]) == ("Hi", "error")


def test_a_schema_from_zod_is_accepted_and_what_is_unenforced_is_named(scripted):
    schema = {"type": "object", "properties": {"code": {"type": "string", "pattern": "^(?!x)"}}}
    shape = {"output_config": {"format": {"type": "json_schema", "schema": schema}}, "max_tokens": 1}
    assert scripted.http.post(ROUTE, json=BODY | shape).raise_for_status().headers["X-Unenforced-Keywords"] == "pattern"


def count(api, **change):
    return post(api, f"{ROUTE}/count_tokens", **BODY | change)["input_tokens"]


@pytest.mark.parametrize(
    "block",
    [
        {"type": "reasoning", "text": "Hm."},
        {"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_search", "input": {"query": "rain"}},
        {"type": "web_search_tool_result", "tool_use_id": "srvtoolu_1", "content": {"error_code": "unavailable"}},
    ],
    ids=lambda block: block["type"],
)
def test_a_conversation_that_began_on_another_server_goes_on(scripted, block):
    def history(*blocks):
        return [*user("a"), {"role": "assistant", "content": [*blocks, {"type": "text", "text": "b"}]}, *user("c")]

    assert count(scripted, messages=history(block)) == count(scripted, messages=history())


def test_a_tool_with_a_schema_is_offered_whatever_its_type(scripted):
    tool = {"name": "find", "input_schema": {"type": "object"}}
    assert count(scripted, tools=[tool | {"type": "function"}]) == count(scripted, tools=[tool]) > count(scripted)


@pytest.mark.parametrize(
    "change",
    [
        {"tools": [{"type": "function", "function": {"name": "find"}}]},
        {"stop_sequences": list("abcdefghijklmnopq")},
        {"messages": [*user("a"), {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "f"}]}]},
    ],
    ids=lambda change: next(iter(change)),
)
def test_a_refusal_names_the_field_that_was_sent(scripted, change):
    response = scripted.http.post(ROUTE, json=BODY | change)
    assert (response.status_code, response.json()["error"]["param"]) == (400, *change)
