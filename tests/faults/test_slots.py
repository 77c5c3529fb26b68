"""Who gets a slot, and how soon a slot is given up."""

import asyncio
import json
import socket

import pytest

from tests.support.backlog import queue_batch_jobs
from tests.support.processes import wait_until
from tests.support.stack import Stack, parse_events
from tests.support.watched_job import WatchedJob

ENDLESS = {"prompt": "[pace:0.05]", "max_tokens": 8000}
CHAT = {"messages": [{"role": "user", "content": "[pace:0.05]"}], "max_tokens": 8000}


@pytest.fixture(scope="module")
def one_slot(tmp_path_factory):
    """Its lease cannot run out within a test, and it sends a heartbeat only when told to."""
    with Stack(tmp_path_factory.mktemp("one_slot")) as stack:
        worker = stack.worker(slots=1, lease=600, wait=False)
        api = stack.api()
        worker.wait_ready()
        yield api


def jobs_with(api, status):
    return api.http.get("/v1/jobs", params={"status": status}).json()["data"]


def test_urgent_jobs_start_past_ten_thousand_batch_jobs(stack, start):
    api, _ = start({"slots": 4, "reserved_slots": 1, "lease": 600})
    asyncio.run(queue_batch_jobs(stack.redis.url, 10_004))
    wait_until(lambda: len(jobs_with(api, "running")) == 3)

    # No batch job can end within the test, so all but the first start only by taking a slot from one.
    urgent = [api.submit(priority=priority, **ENDLESS) for priority in ("high", "normal", "high", "normal")]
    for job in urgent:
        api.until(job, lambda job: job["text"])
    assert {job["id"] for job in jobs_with(api, "running")} == {job["id"] for job in urgent}


def test_a_batch_job_that_makes_room_again_and_again_still_ends_whole(one_slot):
    watched = WatchedJob(one_slot, priority="batch")
    for _ in range(4):
        watched.wait_tokens(2)
        assert one_slot.run(max_tokens=2)["status"] == "completed"
    assert watched.assert_whole()["attempt"] == 5


def test_a_batch_job_that_could_not_continue_keeps_its_slot_once_it_is_read(start):
    api, _ = start({"slots": 1, "engine_option": {"resume": False}})
    watched = WatchedJob(api, max_tokens=80, priority="batch", presence_penalty=1).wait_tokens()
    assert api.run(priority="high")["status"] == "completed"
    assert watched.assert_whole()["attempt"] == 1


def test_a_worker_whose_cache_is_full_takes_no_more(start):
    api, _ = start({"engine_option": {"full_at": 1}})
    first = api.submit(**ENDLESS)
    wait_until(lambda: api.http.get("/v1/workers").json()["data"][0]["load"]["full"])
    second = api.submit()
    assert api.until(first, lambda job: len(job["text"]) > 10)
    assert api.get(second)["status"] == "queued"
    api.cancel(first)
    assert api.wait_job(second)["status"] == "completed"


@pytest.mark.parametrize("ending", ["cancelled", "expired"])
def test_cancel_and_timeout_free_the_engine_within_two_steps(start, ending):
    api, worker = start({"slots": 1, "lease": 600, "engine_option": {"step_seconds": 1}})
    # The engine kills its process if it is ever asked for the fifth token.
    watched = WatchedJob(api, "[kill:4]", timeout=2 if ending == "expired" else None)
    heir = api.submit(max_tokens=4)
    if ending == "cancelled":
        api.cancel(watched.wait_tokens(2).job)

    assert watched.ending().data["status"] == ending
    watched.assert_exact_so_far()
    wait_until(lambda: not worker.alive or api.get(heir)["status"] == "completed")
    assert worker.alive


def test_a_queued_job_expires_without_ever_starting(one_slot):
    blocker = one_slot.submit(**ENDLESS)
    job = one_slot.run(timeout=0.2)
    one_slot.cancel(blocker)
    assert (job["status"], job["error"]["code"], job["attempt"]) == ("expired", "timeout", 0)


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("status", ["queued", "running"])
def test_leaving_a_synchronous_route_frees_the_slot(one_slot, stream, status):
    blocker = one_slot.submit(**ENDLESS) if status == "queued" else None
    if blocker:
        one_slot.until(blocker, lambda job: job["text"])
    body = json.dumps(CHAT | {"stream": stream})
    head = f"POST /v1/chat/completions HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Length: {len(body)}\r\n"
    with socket.create_connection(("127.0.0.1", one_slot.port)) as client:
        client.sendall(f"{head}Content-Type: application/json\r\n\r\n{body}".encode())
        [job] = wait_until(lambda: jobs_with(one_slot, status))

    assert one_slot.wait_job(job)["status"] == "cancelled"
    if blocker:
        one_slot.cancel(blocker)
    assert one_slot.run()["status"] == "completed"


def test_an_engine_error_is_one_explicit_ending_and_the_worker_goes_on(one_slot):
    events = [event for event in one_slot.events(one_slot.submit("[fail:3]")) if event.id]
    assert [event.type for event in events] == ["started", "token", "token", "token", "done"]
    assert (events[-1].data["status"], events[-1].data["error"]["code"]) == ("failed", "engine_error")

    body = {"messages": [{"role": "user", "content": "[fail:3]"}], "stream": True}
    lines = one_slot.http.post("/v1/chat/completions", json=body).text.split("\n")
    chunks = [event.data for event in parse_events(lines) if event.data != "[DONE]"]
    assert [chunk["error"]["code"] for chunk in chunks if "error" in chunk] == ["engine_error"]
    assert not any(choice["finish_reason"] for chunk in chunks for choice in chunk.get("choices", ()))
