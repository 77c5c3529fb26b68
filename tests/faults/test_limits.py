"""Each limit refuses quickly and clearly, in a process whose memory and CPU time are capped."""

import json
import resource
import socket
from http.client import HTTPResponse

import psutil
import pytest

from tests.support.processes import wait_until
from tests.support.stack import Stack
from tests.support.watched_job import WatchedJob

MIB = 2**20
JSON = {"Content-Type": "application/json"}


@pytest.fixture(scope="module")
def capped(tmp_path_factory):
    with Stack(tmp_path_factory.mktemp("limits")) as stack:
        api = stack.api(models=["idle", "crowded"], default_model="idle", max_queued_jobs=3, job_ttl=1)
        room = psutil.Process(api.pid).memory_info().data + 768 * MIB
        resource.prlimit(api.pid, resource.RLIMIT_DATA, (room, room))
        resource.prlimit(api.pid, resource.RLIMIT_CPU, (60, 60))
        yield api


def cpu_seconds(api):
    return sum(psutil.Process(api.pid).cpu_times()[:2])


def nested(depth):
    return '{"prompt": "go", "extra": ' + "[" * (depth - 1) + "]" * (depth - 1) + "}"


BAD_BODIES = {
    "one level too deep": (lambda: nested(65), "64"),
    "millions of levels": (lambda: nested(7 * MIB), "64"),
    "choices": (lambda: json.dumps({"prompt": "go", "n": 17}), "16"),
    "a billion choices": (lambda: json.dumps({"prompt": "go", "n": 10**9}), "16"),
    "stop strings": (lambda: json.dumps({"prompt": "go", "stop": ["x"] * 17}), "16"),
    "millions of stop strings": (lambda: json.dumps({"prompt": "go", "stop": ["x"] * 3 * MIB}), "16"),
    "embedding inputs": (lambda: json.dumps({"input": ["x"] * 2049}), "2048"),
    "millions of embedding inputs": (lambda: json.dumps({"input": ["x"] * 3 * MIB}), "2048"),
    "rerank documents": (lambda: json.dumps({"query": "q", "documents": ["x"] * 2049}), "2048"),
    "millions of wrong stop strings": (lambda: json.dumps({"prompt": "go", "stop": [0] * 5 * MIB}), "stop"),
    "millions of wrong messages": (lambda: json.dumps({"messages": [{}] * 3 * MIB}), ""),
}


@pytest.mark.parametrize("case", BAD_BODIES)
def test_a_body_past_a_limit_is_refused_by_number(capped, case):
    body, words = BAD_BODIES[case]
    before = cpu_seconds(capped)
    response = capped.http.post("/v1/jobs", content=body(), headers=JSON)
    assert response.status_code == 400, response.text
    assert words in response.json()["error"]["message"].replace(",", "")
    assert cpu_seconds(capped) - before < 3


def test_the_deepest_allowed_body_is_accepted(capped):
    assert capped.http.post("/v1/jobs", content=nested(64), headers=JSON).status_code == 202


@pytest.mark.parametrize("declared", [True, False], ids=["declared", "chunked"])
def test_a_large_body_is_refused_before_its_end(capped, declared):
    length = f"Content-Length: {10**12}" if declared else "Transfer-Encoding: chunked"
    head = f"POST /v1/jobs HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Type: application/json\r\n{length}\r\n\r\n"
    with socket.create_connection(("127.0.0.1", capped.port), timeout=60) as client:
        client.sendall(head.encode() + (b"" if declared else b"%x\r\n%b\r\n" % (16 * MIB + 1, b" " * (16 * MIB + 1))))
        response = HTTPResponse(client)
        response.begin()
        assert (response.status, json.load(response)["error"]["code"]) == (413, "body_too_large")


def test_a_full_queue_refuses_until_a_job_leaves_it_and_a_finished_job_expires(capped):
    jobs = [capped.submit(model="crowded") for _ in range(3)]
    refusal = capped.http.post("/v1/jobs", json={"prompt": "go", "model": "crowded"})
    assert (refusal.status_code, refusal.json()["error"]["code"]) == (429, "queue_full")
    assert refusal.headers["retry-after"]

    capped.cancel(jobs[0])
    capped.submit(model="crowded")
    wait_until(lambda: capped.http.get(f"/v1/jobs/{jobs[0]['id']}").status_code == 404)


@pytest.mark.parametrize("fill", [0.85, 1.2])
def test_a_full_redis_refuses_new_jobs_and_lets_running_ones_finish(stack, start, fill):
    api, worker = start({"slots": 1})
    client = stack.redis.client
    watched = WatchedJob(api, max_tokens=100).wait_tokens()
    queued, unwanted = api.submit(), api.submit()
    client.setrange("ballast", 64 * MIB, "x")
    client.config_set("maxmemory", int(client.info("memory")["used_memory"] / fill))

    refusal = api.http.post("/v1/jobs", json={"prompt": "go"})
    assert (refusal.status_code, refusal.json()["error"]["code"]) == (503, "store_full")
    assert refusal.headers["retry-after"]
    assert api.cancel(unwanted)["status"] == "cancelled"
    assert watched.assert_whole()["attempt"] == 1
    if fill > 1:
        assert api.get(queued)["status"] == "queued"
    else:
        assert api.wait_job(queued)["status"] == "completed"

    client.delete("ballast")
    assert api.wait_job(queued)["status"] == api.run()["status"] == "completed"
    assert worker.alive
