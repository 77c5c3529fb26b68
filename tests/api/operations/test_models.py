"""Aliases, and retiring a model."""

from collections import Counter

from tests.support.backlog import queue_batch_jobs
from tests.support.fleet import ADMIN_KEY, ENDLESS, Scrape, admin, models, ok, post_job, refusal


def set_alias(api, name, **weights):
    return admin(api, "PUT", f"/aliases/{name}", {"models": weights})


def test_an_alias_splits_jobs_by_weight_and_switches_at_once(stack):
    settings = {"admin_key": ADMIN_KEY, "models": "old,new", "default_model": "team/chat"}
    api, other = stack.api(wait=False, **settings), stack.api(**settings)
    ok(set_alias(api.wait_ready(), "team/chat", old=4, new=1))
    drawn = Counter(other.submit(model="team/chat")["model"] for _ in range(200))
    # Six standard deviations around 40.
    assert 6 <= drawn["new"] <= 74
    listed = models(other)["team/chat"]
    assert (listed["queued"], listed["alias_of"]) == (200, {"old": 4, "new": 1})
    assert ok(other.http.get("/v1/models/team/chat")) == listed
    first = ok(post_job(other, {"Idempotency-Key": "k"}))

    ok(set_alias(api, "team/chat", old=0, new=1))
    assert {other.submit()["model"] for _ in range(20)} == {"new"}
    assert ok(post_job(other, {"Idempotency-Key": "k"}))["id"] == first["id"]
    assert refusal(admin(api, "DELETE", "/models/new")) == (409, "model_in_use")
    assert ok(admin(api, "GET", "/aliases"))["data"] == [{"name": "team/chat", "models": {"old": 0, "new": 1}}]

    ok(admin(api, "DELETE", "/aliases/team/chat"))
    assert refusal(post_job(other, {}, model="team/chat")) == (404, "model_not_found")


def test_an_alias_may_take_a_models_name_but_must_point_at_models(stack):
    api = stack.api(admin_key=ADMIN_KEY, models="old,new")
    ok(set_alias(api, "old", new=1))
    ok(set_alias(api, "chat", old=1))
    assert (api.submit(model="old")["model"], api.submit(model="chat")["model"]) == ("new", "old")
    for weights in ({}, {"old": 0}, {"old": -1}, {"old": "1"}):
        assert refusal(set_alias(api, "bad", **weights)) == (400, "invalid_value")
    for target in ("unknown", "chat"):
        assert refusal(set_alias(api, "bad", **{target: 1})) == (404, "model_not_found")
    assert refusal(set_alias(api, "a%09b", old=1)) == (400, "invalid_value")
    assert refusal(admin(api, "DELETE", "/aliases/bad")) == (404, "alias_not_found")


def test_retiring_fails_queued_jobs_and_lasts_until_a_worker_loads_the_model(stack):
    worker = stack.worker(slots=1, wait=False)
    api = stack.api(admin_key=ADMIN_KEY, models="scripted")
    worker.wait_ready()
    running = api.until(api.submit(**ENDLESS), lambda job: job["text"])
    queued = api.submit()
    assert ok(admin(api, "DELETE", "/models/scripted"))["failed_jobs"] == 1
    done = list(api.events(queued))[-1].data
    assert (done["status"], done["error"]["code"]) == ("failed", "model_retired")
    assert api.get(running)["status"] == "running"
    assert refusal(post_job(api, {}, model="scripted")) == (404, "model_not_found")
    assert models(api) == {}

    ok(admin(api, "POST", "/workers/worker-0/drain"))
    assert api.wait_job(running)["error"]["code"] == "model_retired"
    ok(admin(api, "POST", "/workers/worker-0/load"))
    assert api.run(model="scripted")["status"] == "completed"


async def test_a_long_queue_is_retired_in_short_calls(stack):
    stack.worker().terminate()
    api = stack.api(admin_key=ADMIN_KEY)
    await queue_batch_jobs(stack.redis.url, 500)
    stack.redis.client.config_set("slowlog-max-len", 10**6, "slowlog-log-slower-than", 0)
    assert ok(admin(api, "DELETE", "/models/scripted"))["failed_jobs"] == 500
    stack.redis.client.config_set("slowlog-log-slower-than", -1)
    assert Scrape(api)("jobs_total", model="scripted", status="failed") == 500

    # The log holds each script after the commands that it ran, and a job's end is one XADD.
    ended_by_call = [0]
    for entry in reversed(stack.redis.client.slowlog_get(10**6)):
        if entry["command"].startswith(b"XADD"):
            ended_by_call[-1] += 1
        elif entry["command"].startswith(b"EVAL"):
            ended_by_call.append(0)
    assert (sum(ended_by_call), max(ended_by_call)) == (500, 100)
