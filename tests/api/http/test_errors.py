"""A bad body or query gets an error that names the cause."""

import pytest


@pytest.mark.parametrize(
    "content", [b"", b"{", b"[]", b'{"prompt": "\xff"}', b'{"prompt": "\\ud800', b'{"top_p": NaN}']
)
def test_malformed_json_is_400(scripted, content):
    response = scripted.http.post("/v1/jobs", content=content)
    assert (response.status_code, response.json()["error"]["code"]) == (400, "invalid_json")


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({}, "messages"),
        ({"messages": []}, "messages"),
        ({"messages": "hello"}, "messages"),
        ({"messages": [{"role": "wizard", "content": "a"}]}, "messages[0].role"),
        ({"prompt": "a", "temperature": "hot"}, "temperature"),
        ({"prompt": "a", "temperature": -1}, "temperature"),
        ({"prompt": "a", "top_p": 1.5}, "top_p"),
        ({"prompt": "a", "max_tokens": True}, "max_tokens"),
        ({"prompt": "a", "priority": "urgent"}, "priority"),
        ({"prompt": "a", "timeout": 0}, "timeout"),
        ({"prompt": "a", "metadata": {"a": 1}}, "metadata.a"),
    ],
)
def test_a_bad_field_is_named(scripted, body, param):
    response = scripted.http.post("/v1/jobs", json=body)
    error = response.json()["error"]
    assert (response.status_code, error["param"], error["type"]) == (400, param, "invalid_request_error")
    assert param in error["message"]


@pytest.mark.parametrize("query", ["status=asleep", "limit=0", "limit=many", "after=job_nothing"])
def test_a_bad_list_query_is_named(scripted, query):
    response = scripted.http.get(f"/v1/jobs?{query}")
    assert (response.status_code, response.json()["error"]["param"]) == (400, query.partition("=")[0])
