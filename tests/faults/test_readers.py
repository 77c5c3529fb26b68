"""Readers that come late, leave early, sit idle or never read."""

import socket
from contextlib import ExitStack
from http.client import HTTPResponse

import psutil
import pytest

from tests.support.leftovers import job_channels
from tests.support.processes import wait_until
from tests.support.scripted_engine import expected_text
from tests.support.stack import Stack, parse_events, text_of

MIB = 2**20


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    with Stack(tmp_path_factory.mktemp("readers")) as stack:
        yield stack


@pytest.fixture(scope="module")
def api(stack):
    worker = stack.worker(context=100_000, engine_option={"step_seconds": 0.0002}, wait=False)
    api = stack.api(models=["unserved"], default_model="scripted")
    worker.wait_ready()
    return api


def open_stream(api, job, receive_buffer=None):
    """A socket that has got its headers."""
    reader = socket.socket()
    if receive_buffer:
        reader.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, receive_buffer)
    reader.settimeout(60)
    reader.connect(("127.0.0.1", api.port))
    reader.sendall(f"GET {job['stream_url']} HTTP/1.1\r\nHost: 127.0.0.1\r\nConnection: close\r\n\r\n".encode())
    assert reader.recv(12, socket.MSG_PEEK) == b"HTTP/1.1 200"
    return reader


def read_to_the_end(reader):
    response = HTTPResponse(reader)
    response.begin()
    return list(parse_events(response.read().decode().split("\n")))


def test_a_late_reader_gets_the_whole_text_and_then_done(api):
    job = api.submit("[pace:0.002]", max_tokens=600, seed=5)
    api.until(job, lambda job: job["last_event_id"] > 300)
    midway, afterwards = list(api.events(job)), list(api.events(job))

    assert midway == afterwards
    assert [event.id for event in midway] == list(range(1, 603))
    assert (text_of(midway), midway[-1].type) == (expected_text(5, 600), "done")


def test_deleting_a_job_ends_its_streams(api):
    job = api.submit("[pace:0.05]", max_tokens=8000)
    with open_stream(api, job) as reader:
        api.http.delete(f"/v1/jobs/{job['id']}").raise_for_status()
        done = read_to_the_end(reader)[-1]
    assert (done.type, done.data["status"], done.data["text"]) == ("done", "cancelled", "")


def test_more_idle_streams_than_pooled_connections_hold_none_of_them(stack, api):
    jobs = [api.submit(model="unserved") for _ in range(200)]
    with ExitStack() as readers:
        for job in jobs:
            readers.enter_context(open_stream(api, job))
        wait_until(lambda: len(job_channels(stack.redis.client)) == 200)
        assert api.run()["status"] == "completed"
        assert len(stack.redis.client.client_list()) < 64


def test_a_thousand_streams_leave_nothing_behind(stack, api):
    process = psutil.Process(api.pid)

    def finish_and_abandon(rounds):
        for _ in range(rounds):
            jobs = [api.submit(model="unserved") for _ in range(10)]
            readers = [(open_stream(api, job), open_stream(api, job)) for job in jobs for _ in range(5)]
            for _, abandoned in readers:
                abandoned.close()
            for job in jobs[:5]:
                api.cancel(job)
            for index, (reader, _) in enumerate(readers):
                with reader:
                    assert index >= 25 or read_to_the_end(reader)[-1].type == "done"
        wait_until(lambda: not job_channels(stack.redis.client), what="every channel is closed")

    def client_connections():
        return [each for each in process.net_connections() if each.raddr and each.laddr.port == api.port]

    finish_and_abandon(3)
    memory = process.memory_info().rss
    finish_and_abandon(10)

    wait_until(lambda: len(client_connections()) <= 1, what="only this test's own connection is left")
    assert len(stack.redis.client.client_list()) < 64 + 16
    # A stream that stayed would hold some 30 KB.
    assert process.memory_info().rss - memory < 8 * MIB


def test_readers_that_never_read_cost_bounded_memory_and_miss_nothing_later(api):
    process, tokens = psutil.Process(api.pid), 8000
    job = api.submit("[prefill:1]", max_tokens=tokens, seed=9, logprobs=20, timeout=250)
    memory = process.memory_info().rss
    with ExitStack() as stalled:
        readers = [stalled.enter_context(open_stream(api, job, receive_buffer=4096)) for _ in range(8)]
        wait_until(lambda: api.http.get("/v1/workers").json()["data"][0]["running"])
        wait_until(lambda: not api.http.get("/v1/workers").json()["data"][0]["running"], timeout=200, interval=0.2)
        grown = process.memory_info().rss - memory
        events = read_to_the_end(readers[0])

    assert text_of(events) == expected_text(9, tokens)
    assert sum(len(str(event.data)) for event in events if event.type == "token") > 10 * MIB
    assert grown < 16 * MIB
