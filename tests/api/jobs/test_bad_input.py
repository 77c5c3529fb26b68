"""Bad submissions get an error that names the cause, and harm nobody else."""

import pytest

from tests.support.scripted_engine import expected_text


@pytest.mark.parametrize(
    "content", [b"", b"{", b"[]", b'{"prompt": "\xff"}', b'{"prompt": "\\ud800"}', b'{"top_p": NaN}']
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


def test_an_unknown_model_is_404_with_the_known_ones(scripted):
    response = scripted.http.post("/v1/jobs", json={"prompt": "a", "model": "other"})
    assert (response.status_code, response.json()["error"]["code"]) == (404, "model_not_found")
    assert "scripted" in response.json()["error"]["message"]


def test_a_model_must_be_named_only_where_there_are_several_and_no_default(stack):
    undecided, decided = stack.api(models="a,b"), stack.api(models="a,b", default_model="b")
    assert undecided.http.post("/v1/jobs", json={"prompt": "a"}).json()["error"]["param"] == "model"
    assert decided.submit()["model"] == "b"


def test_bad_jobs_fail_alone(scripted):
    good = scripted.submit("[pace:0.01]", seed=5, max_tokens=50)
    too_long, broken = scripted.run("x" * 9000), scripted.run("[fail:3]")
    assert (too_long["status"], too_long["error"]["code"]) == ("failed", "context_length_exceeded")
    assert "8192" in too_long["error"]["message"]
    assert (broken["status"], broken["error"]["code"], len(broken["text"])) == ("failed", "engine_error", 3)
    assert scripted.wait_job(good)["text"] == expected_text(5, 50)


def test_a_model_that_cannot_load_stops_the_worker_with_the_cause(stack):
    worker = stack.worker("broken", wait=False)
    assert worker.wait() == 2
    assert "The scripted model is broken." in worker.log
    assert "Traceback" not in worker.log


def test_a_worker_that_a_stored_config_keeps_from_loading_says_how_to_drop_it(stack):
    api = stack.api(models="scripted", admin_key="admin", key="admin")
    api.http.patch("/admin/models/scripted/config", json={"load": {"revision": "broken"}}).raise_for_status()
    worker = stack.worker(wait=False)
    assert worker.wait() == 2
    assert "DELETE /admin/models/scripted/config" in worker.log
