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
