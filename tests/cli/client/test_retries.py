import json
import subprocess
import sys
import time
from email.utils import formatdate

import httpx
import pytest

from tests.cli.client.scripted_api import ScriptedApi, event, job, refusal, stream, token
from tokenspool import ApiError, Client, JobFailed, TokenEvent, Unreachable


@pytest.fixture
def scripted(connect):
    def scripted(*answers, url="http://api.test", **options):
        api = ScriptedApi(*answers)
        return connect(url, transport=httpx.MockTransport(api), **options), api.requests

    return scripted


def test_every_try_of_a_submit_carries_one_key_and_the_next_submit_another(scripted):
    client, requests = scripted(httpx.ReadError("reset"), refusal(503), httpx.Response(502, text="<html>"), job())
    assert client.submit("Hi", max_tokens=3, extra={"echo": True}).id == "job_1"
    client.submit("Hi")
    keys = [request.headers["Idempotency-Key"] for request in requests]
    assert keys[:4] == [keys[0]] * 4
    assert keys[4] != keys[0]
    expected = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 3, "echo": True}
    assert json.loads(requests[3].content) == expected


def test_retry_after_is_waited_out(scripted):
    client, _ = scripted(refusal(429, **{"Retry-After": "0.5"}), job())
    began = time.monotonic()
    client.submit("Hi")
    assert time.monotonic() - began >= 0.5


@pytest.mark.parametrize("as_date", [False, True])
def test_a_retry_after_beyond_the_patience_is_raised_at_once(scripted, as_date):
    header = formatdate(time.time() + 3600, usegmt=True) if as_date else "3600"
    client, requests = scripted(refusal(429, "queue_full", **{"Retry-After": header}))
    with pytest.raises(ApiError) as caught:
        client.submit("Hi")
    assert (caught.value.status, caught.value.code, len(requests)) == (429, "queue_full", 1)
    assert caught.value.retry_after == pytest.approx(3600, abs=60)


@pytest.mark.parametrize("status", [400, 401, 404, 409, 500])
def test_a_lasting_refusal_is_not_retried(scripted, status):
    client, requests = scripted(refusal(status))
    with pytest.raises(ApiError, match="Because no"):
        client.submit("Hi")
    assert len(requests) == 1


def test_an_absent_api_is_given_up_on_without_showing_its_password(scripted):
    client, requests = scripted(httpx.ConnectError("refused"), url="http://me:hunter2@api.test", retry_for=0.2)
    with pytest.raises(Unreachable, match=r"at http://api\.test: refused"):
        client.get("job_1")
    assert len(requests) > 1


@pytest.mark.parametrize("status", [200, 301, 404])
def test_another_kind_of_server_is_named_as_such(scripted, status):
    client, _ = scripted(httpx.Response(status, text="<html>"))
    for call in (client.models, lambda: client.get("job_1"), lambda: list(client.stream("job_1"))):
        with pytest.raises(ApiError, match="Check the URL"):
            call()


def test_wait_asks_again_until_the_job_ends(scripted):
    client, requests = scripted(job(), httpx.ReadTimeout(""), job("running"), job("failed"))
    assert client.wait("job_1").status == "failed"
    assert {request.headers["Prefer"] for request in requests} == {"wait=20"}


def test_a_stream_resumes_after_each_kind_of_break_without_a_gap_or_a_repeat(scripted):
    client, requests = scripted(
        stream(token(1, "a"), token(2, "b")[:-1], httpx.ReadError("reset")),
        httpx.ConnectError("refused"),
        stream(token(2, "b")),
        stream(b"retry: 1000\n\n: keep-alive\n\n"),
        stream(token(2, "b"), event("novelty", {}), token(3, "c"), event("done", job("completed"), 4)),
    )
    assert list(client.stream_text("job_1")) == ["a", "b", "c"]
    assert [request.headers.get("Last-Event-ID") for request in requests] == [None, "1", "1", "2", "2"]


@pytest.mark.parametrize("line_end", [b"\n", b"\r\n"])
def test_a_stream_cut_at_every_byte_gives_the_exact_text(scripted, line_end):
    text = " é🙂\n\r\u2028\x85data: x"
    wire = (token(1, text) + event("done", job("completed"), 2)).replace(b"\n", line_end)
    client, _ = scripted(stream(*(bytes([byte]) for byte in wire)))
    assert "".join(client.stream_text("job_1")) == text


def test_an_error_event_is_final(scripted):
    client, requests = scripted(stream(token(1, "a"), event("error", {"error": {"message": "Lost.", "code": "lost"}})))
    events = client.stream("job_1")
    assert next(events) == TokenEvent(index=0, text="a")
    with pytest.raises(ApiError, match="Lost") as caught:
        next(events)
    assert (caught.value.code, len(requests)) == ("lost", 1)


def test_the_text_of_a_failed_job_does_not_look_finished(scripted):
    failed = job("failed", error={"code": "engine_error", "message": "It broke."})
    client, _ = scripted(stream(token(1, "a"), event("done", failed, 2)))
    with pytest.raises(JobFailed, match="job_1 failed: It broke"):
        list(client.stream_text("job_1"))


@pytest.mark.parametrize("url", ["api.test:81", "http://api.test:81/", "http://api.test:81/v1", " api.test:81/v1/ "])
def test_the_url_may_be_spelled_as_people_do(scripted, url):
    client, requests = scripted(job(), url=url)
    client.get("job_1")
    assert requests[0].url == "http://api.test:81/v1/jobs/job_1"


def test_the_url_and_key_come_from_variables(scripted, monkeypatch):
    monkeypatch.setenv("TOKENSPOOL_URL", "https://api.test/llm")
    monkeypatch.setenv("TOKENSPOOL_API_KEY", "secret\n")
    client, requests = scripted(job(), url=None)
    client.get("job_1")
    assert requests[0].url == "https://api.test/llm/v1/jobs/job_1"
    assert requests[0].headers["Authorization"] == "Bearer secret"


@pytest.mark.parametrize("job_id", ["", "..", "a/../../admin", "a?b", "a b"])
def test_an_id_cannot_name_another_route(scripted, job_id):
    client, requests = scripted(job())
    with pytest.raises(ValueError, match="not a job's id"):
        client.delete(job_id)
    assert requests == []


def test_a_bad_url_or_key_is_refused_without_showing_the_key():
    with pytest.raises(ValueError, match="URL must look like"):
        Client("redis://127.0.0.1")
    with pytest.raises(ValueError, match=r"^The API key holds a line break[a-z .]*$"):
        Client(api_key="hunter2\nX-Admin: 1")


def test_map_refuses_one_string(scripted):
    client, _ = scripted(job())
    with pytest.raises(TypeError, match="many prompts"):
        list(client.map("Hello"))


def test_the_client_imports_no_server_code():
    code = "import sys; from tokenspool import AsyncClient, Client; print(*sys.modules)"
    modules = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert "httpx" in modules
    assert not modules & {"tokenspool_api", "tokenspool_worker", "tokenspool_shared.store", "redis", "fastapi", "torch"}
