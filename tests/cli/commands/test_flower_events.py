"""Flower, watching real Celery workers."""

from contextlib import suppress

import httpx

from tests.support.processes import Process, flags, free_port, tokenspool, wait_until


def test_flower_shows_each_job_in_its_true_state_and_no_prompt(stack):
    port, api = free_port(), stack.api(models="idle")
    command = tokenspool("flower", *flags(port=port, redis_url=stack.redis.url))
    flower = stack.adopt(Process(command, stack.folder / "flower.log", {"FLOWER_UNAUTHENTICATED_API": "1"}))
    worker = stack.worker()

    def page(path):
        with suppress(httpx.TransportError):
            return httpx.get(f"http://127.0.0.1:{port}{path}", trust_env=False).raise_for_status()

    def state(job):
        return page("/api/tasks").json().get(job["id"], {}).get("state")

    flower.wait_for(lambda: (seen := page("/workers?json=1")) and worker.name in seen.text, "Flower sees the worker")
    slow = {"prompt": "secret [pace:0.1]", "max_tokens": 4000, "model": "scripted"}
    cancelled = api.until(api.submit(**slow), lambda job: job["text"])
    expected = [
        (api.run("secret", model="scripted"), "SUCCESS"),
        (api.run("secret [fail:1]", model="scripted"), "FAILURE"),
        (api.cancel(cancelled), "REVOKED"),
        (api.submit("secret", model="idle"), "PENDING"),
        (api.run("secret", model="idle", timeout=0.1), "REVOKED"),
        (running := api.submit(**slow), "STARTED"),
    ]
    wait_until(lambda: [state(job) for job, _ in expected] == [name for _, name in expected], what="the states")
    assert "secret" not in page("/api/tasks").text
    worker.terminate()
    wait_until(lambda: state(running) == "RETRY", what="the hand-over")
