"""Under `unstored_ttl`, a synchronous job with `store: false` is erased soon after its delivery."""

import pytest
import redis

from tests.api.dialects.clients import post, streamed, user
from tests.support.processes import wait_until
from tests.support.scripted_engine import expected_text
from tests.support.stack import Stack, parse_events

TTL = 2
RESPONSES, CHAT = "/v1/responses", "/v1/chat/completions"


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    with Stack(tmp_path_factory.mktemp("unstored")) as stack:
        worker = stack.worker(wait=False, engine_option={"tokens_per_step": 8})
        stack.main_api = stack.api(unstored_ttl=TTL)
        worker.wait_ready()
        yield stack


@pytest.fixture
def api(stack):
    return stack.main_api


@pytest.fixture
def store(stack):
    with redis.Redis.from_url(stack.redis.url, decode_responses=True) as client:
        yield client


def job_of(reply):
    return {"id": reply["id"].replace("resp", "job")}


def keys_of(store, job):
    return store.keys(f"*{job['id']}*")


def wait_for_one_ttl(api, store):
    job = job_of(post(api, RESPONSES, input="go", max_output_tokens=1, store=False))
    wait_until(lambda: not keys_of(store, job), what="a later job is erased")


def test_only_a_synchronous_job_that_asks_for_it_is_erased(api, store):
    chat, response = {"messages": user("go"), "max_tokens": 3}, {"input": "go", "max_output_tokens": 3}
    kept = [
        post(api, CHAT, **chat),
        post(api, RESPONSES, **response),
        post(api, RESPONSES, **response, store=False, background=True),
        api.run(**chat, store=False),
    ]
    erased = [
        post(api, CHAT, **chat, store=False),
        post(api, RESPONSES, **response, store=False),
        streamed(api, RESPONSES, **response, store=False)[-1]["response"],
    ]
    wait_until(lambda: not any(keys_of(store, job_of(reply)) for reply in erased), what="the jobs are erased")
    assert {job["id"] for job in api.http.get("/v1/jobs").json()["data"]} == {job_of(reply)["id"] for reply in kept}


def test_a_retry_gets_the_same_answer_until_the_job_is_erased(api, store):
    def ask():
        body = {"input": "go", "max_output_tokens": 9, "store": False}
        return api.http.post(RESPONSES, json=body, headers={"Idempotency-Key": "once"}).raise_for_status().json()

    first = ask()
    assert ask() == first
    wait_until(lambda: not store.keys("*idempotency*"), what="the key is erased")
    assert ask()["id"] != first["id"]


def test_a_reader_far_behind_its_job_gets_all_of_it(api, store):
    # The opening repeats `user`, and so overfills the sockets' buffers.
    body = {"input": "go", "max_output_tokens": 50, "seed": 1, "store": False, "stream": True, "user": "x" * 6_000_000}
    with api.http.stream("POST", RESPONSES, json=body) as response:
        job = api.wait_job({"id": response.headers["X-Job-Id"]})
        wait_for_one_ttl(api, store)
        *events, last = parse_events(response.read().decode().split("\n"))
    assert "".join(event.data.get("delta", "") for event in events) == expected_text(1, 50)
    assert last.type == "response.incomplete"
    wait_until(lambda: not keys_of(store, job), what="the job is erased")


def test_a_job_is_erased_though_its_api_process_and_its_worker_died(stack, api, store):
    doomed = stack.api(unstored_ttl=TTL, wait=False)
    workers = [stack.worker("two", wait=False) for _ in range(2)]
    for process in (doomed, *workers):
        process.wait_ready()
    body = {"model": "two", "input": "[pace:0.05]", "max_output_tokens": 60, "store": False, "stream": True}
    with doomed.http.stream("POST", RESPONSES, json=body) as response:
        job = {"id": response.headers["X-Job-Id"]}
        doomed.kill()
    holder = api.get(job)["worker"]
    next(worker for worker in workers if worker.name == holder).kill()
    ended = api.wait_job(job)
    assert (ended["status"], ended["attempt"]) == ("completed", 2)
    wait_until(lambda: not keys_of(store, job), what="the job is erased")
