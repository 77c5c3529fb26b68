"""The job routes, on a stack that nothing breaks."""

import uuid

import pytest

from tests.support.processes import wait_until
from tests.support.scripted_engine import expected_text

SLOW = {"prompt": "[pace:0.05]", "max_tokens": 4000}


def test_submit_answers_202_with_the_job_and_where_it_is(scripted):
    response = scripted.http.post("/v1/jobs", json={"prompt": "go", "max_tokens": 5, "metadata": {"a": "<b>\n"}})
    job = response.json()
    assert response.status_code == 202
    assert response.headers["location"] == f"/v1/jobs/{job['id']}"
    assert (job["object"], job["model"], job["status"], job["priority"]) == ("job", "scripted", "queued", "normal")
    assert job["metadata"] == {"a": "<b>\n"}
    assert len(job["id"]) >= len("job_") + 32


def test_a_finished_job_has_its_text_result_usage_and_timings(scripted):
    job = scripted.run("abc", seed=7, max_tokens=12)
    assert (job["status"], job["attempt"], job["error"], job["position"]) == ("completed", 1, None, None)
    assert job["text"] == job["result"]["choices"][0]["text"] == expected_text(7, 12)
    assert job["usage"] == {"prompt_tokens": 3, "completion_tokens": 12, "total_tokens": 15}
    assert 0 <= job["timings"]["queued_s"] <= job["timings"]["first_token_s"]
    assert [step["event"] for step in job["timeline"]] == ["queued", "started", "completed"]


def test_a_chat_job_has_a_chat_completion_as_its_result(scripted):
    job = scripted.run(messages=[{"role": "user", "content": "[say:Hello]"}])
    assert job["result"]["object"] == "chat.completion"
    assert job["result"]["choices"][0]["message"]["content"] == "Hello"


def test_prefer_wait_answers_200_only_if_the_job_ends_in_time(scripted):
    quick = scripted.http.post("/v1/jobs", json={"prompt": "[say:ok]"}, headers={"Prefer": "respond-async, wait=60"})
    assert (quick.status_code, quick.json()["text"]) == (200, "ok")
    slow = scripted.http.post("/v1/jobs", json=SLOW, headers={"Prefer": "wait=1"})
    assert slow.status_code == 202
    assert scripted.cancel(slow.json())["status"] == "cancelled"


def test_an_idempotency_key_gives_the_same_job_or_a_conflict(scripted):
    headers = {"Idempotency-Key": f"{uuid.uuid4()} with: spaces*"}
    first = scripted.http.post("/v1/jobs", json={"prompt": "a", "max_tokens": 3}, headers=headers).json()
    scripted.wait_job(first)
    again = scripted.http.post("/v1/jobs", json={"max_tokens": 3, "prompt": "a"}, headers=headers)
    assert again.json()["id"] == first["id"]
    other = scripted.http.post("/v1/jobs", json={"prompt": "b", "max_tokens": 3}, headers=headers)
    assert (other.status_code, other.json()["error"]["code"]) == (409, "idempotency_conflict")


def test_cancel_keeps_the_text_so_far_and_is_harmless_afterwards(scripted):
    job = scripted.until(scripted.submit(**SLOW, seed=3), lambda job: len(job["text"]) > 2)
    cancelled = scripted.cancel(job)
    assert cancelled["status"] == "cancelled"
    assert cancelled["text"] == expected_text(3, cancelled["usage"]["completion_tokens"]) != ""
    assert scripted.cancel(job) == cancelled
    assert scripted.cancel(scripted.run())["status"] == "completed"


@pytest.mark.parametrize("method_and_suffix", [("GET", ""), ("DELETE", ""), ("POST", "/cancel"), ("GET", "/stream")])
def test_an_unknown_or_deleted_job_is_404(scripted, method_and_suffix):
    method, suffix = method_and_suffix
    deleted = scripted.run()["id"]
    assert scripted.http.delete(f"/v1/jobs/{deleted}").json()["deleted"] is True
    for job_id in (deleted, "job_nothing", "*"):
        response = scripted.http.request(method, f"/v1/jobs/{job_id}{suffix}")
        assert (response.status_code, response.json()["error"]["code"]) == (404, "job_not_found")


def test_delete_erases_the_prompt_and_the_output_from_redis(stack):
    api = stack.api()
    stack.worker()
    job = api.run("[say:a secret]")
    api.http.delete(f"/v1/jobs/{job['id']}").raise_for_status()
    [tombstone] = stack.redis.client.keys(f"*{job['id']}*")
    assert "secret" not in str(stack.redis.client.hgetall(tombstone))
    assert 0 < stack.redis.client.ttl(tombstone) <= 60


def test_jobs_wait_for_a_worker_and_start_by_priority_then_in_order(stack):
    api = stack.api(models="scripted")
    jobs = [api.submit(priority=priority) for priority in ("batch", "normal", "high", "normal")]
    assert [api.get(job)["position"] for job in jobs] == [4, 2, 1, 3]
    stack.worker(slots=1)
    starts = [api.wait_job(job)["timeline"][1]["at"] for job in jobs]
    assert sorted(starts) == [starts[index] for index in (2, 1, 3, 0)]


def test_a_timeout_expires_a_job_whether_queued_or_running(stack):
    api = stack.api(models="idle")
    stack.worker()
    queued, running = api.submit(model="idle", timeout=0.2), api.submit(**SLOW, model="scripted", timeout=2)
    for job in map(api.wait_job, (queued, running)):
        assert (job["status"], job["error"]["code"]) == ("expired", "timeout")
    assert api.get(running)["text"]


def test_a_finished_job_is_gone_after_its_time(stack):
    api = stack.api(models="idle", job_ttl=1)
    job = api.cancel(api.submit())
    wait_until(lambda: api.http.get(f"/v1/jobs/{job['id']}").status_code == 404)
    wait_until(lambda: not stack.redis.client.keys("*job*"))


def test_the_list_is_newest_first_filtered_and_paged(stack):
    api = stack.api(models="a,b")
    ids = [api.submit(model="ab"[index % 2])["id"] for index in range(5)]
    api.cancel({"id": ids[2]})

    def listed(**query):
        page = api.http.get("/v1/jobs", params=query).raise_for_status().json()
        return [ids.index(job["id"]) for job in page["data"]], page["has_more"]

    assert listed() == ([4, 3, 2, 1, 0], False)
    assert listed(limit=2) == ([4, 3], True)
    assert listed(limit=2, after=ids[3]) == ([2, 1], True)
    assert listed(model="a", status="queued") == ([4, 0], False)
    assert listed(status="cancelled") == ([2], False)
    api.http.delete(f"/v1/jobs/{ids[3]}")
    assert listed(after=ids[3]) == ([2, 1, 0], False)
    assert listed() == ([4, 2, 1, 0], False)


def test_models_and_workers_are_listed(scripted):
    [model] = scripted.http.get("/v1/models").json()["data"]
    assert (model["id"], model["object"], model["workers"]) == ("scripted", "model", 1)
    [worker] = scripted.http.get("/v1/workers").json()["data"]
    assert (worker["model"], worker["engine"], worker["state"], worker["slots"]) == (
        "scripted",
        "scripted",
        "ready",
        32,
    )
