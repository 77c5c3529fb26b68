import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from tests.support.processes import wait_until
from tests.support.stack import text_of
from tests.support.watched_job import WatchedJob


def assert_refuses_work(api, job):
    refusal = api.http.post("/v1/jobs", json={"prompt": "go"})
    assert (refusal.status_code, refusal.headers["retry-after"]) == (503, "1")
    assert refusal.elapsed.total_seconds() < 10
    assert (api.http.get("/ready").status_code, api.http.get("/health").status_code) == (503, 200)
    stream = api.http.get(job["stream_url"])
    assert (stream.status_code, stream.text) == (200, "retry: 500\n\n")


def worker_readiness(worker):
    return httpx.get(f"{worker.health_url}/ready", trust_env=False).status_code


def test_a_redis_restart_loses_nothing_and_needs_no_other_restart(stack, start):
    stack.redis.client.config_set("appendfsync", "always")
    api, worker = start({"slots": 1})
    watched = WatchedJob(api).wait_tokens()
    queued = [api.submit() for _ in range(3)]
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(api.wait_job, queued[-1])
        wait_until(lambda: stack.redis.client.pubsub_channels("tokenspool:ended:*"))
        stack.redis.kill()
        assert_refuses_work(api, watched.job)
        wait_until(lambda: worker_readiness(worker) == 503)
        stack.redis.start()
        assert waiting.result()["status"] == "completed"

    watched.assert_whole()
    assert [api.wait_job(job)["status"] for job in queued] == ["completed"] * 3
    assert api.run()["status"] == "completed"


def test_thirty_seconds_of_silence_lose_nothing_though_old_connections_stay_dead(start, proxy):
    api, _ = start({"slots": 1}, redis_url=proxy.redis_url)
    with ThreadPoolExecutor(16) as pool:
        watched = WatchedJob(api, max_tokens=300).wait_tokens()
        queued = list(pool.map(lambda _: api.submit(max_tokens=2), range(48)))
        proxy.go_silent()
        back_at = time.monotonic() + 30
        while time.monotonic() < back_at - 10:
            assert_refuses_work(api, watched.job)
            time.sleep(1)
        time.sleep(max(0, back_at - time.monotonic()))
        proxy.heal()

        watched.assert_whole()
        api.wait_ready()

        def status(job):
            # A command that was sent just before the end may yet time out, and the API then answers 503 for a moment.
            return api.http.get(f"/v1/jobs/{job['id']}").json().get("status")

        wait_until(lambda: set(pool.map(status, queued)) == {"completed"}, interval=0.5)


def test_a_worker_cut_off_from_redis_loses_its_job_and_returns(stack, start, proxy):
    api, cut_off = start({"redis_url": proxy.redis_url}, lease=1.5)
    watched = WatchedJob(api, max_tokens=200).wait_tokens()
    proxy.go_silent()
    other = stack.worker(lease=1.5)
    wait_until(lambda: watched.workers[-1] == other.name)
    proxy.heal()

    watched.assert_whole()
    other.terminate()
    assert api.run()["worker"] == cut_off.name


def test_a_worker_goes_on_consuming_after_many_dropped_connections(start, proxy):
    api, _ = start({}, redis_url=proxy.redis_url)
    watched = WatchedJob(api).wait_tokens()
    for _ in range(10):
        proxy.drop_connections()
        time.sleep(0.3)

    watched.assert_whole()
    assert api.run()["status"] == "completed"


@pytest.mark.parametrize("fault", ["restart", "drop", "silence"])
def test_streams_are_live_again_after_each_lost_connection(stack, start, proxy, fault):
    """With no keep-alive to make them read the log, only pub/sub can move them."""
    api, _ = start({}, api={"redis_url": proxy.redis_url, "keep_alive": 3600})
    for _ in range(2):
        watched = WatchedJob(api, max_tokens=60).wait_tokens()
        if fault == "restart":
            stack.redis.terminate()
            stack.redis.start()
        elif fault == "drop":
            proxy.drop_connections()
        else:
            proxy.go_silent()
            wait_until(lambda: api.http.get("/ready").status_code == 503)
            proxy.heal()
        wait_until(lambda watched=watched: watched.logged[-1].type == "done")
        watched.assert_whole()
        api.wait_ready()
    assert "duty" not in api.log


def test_a_vanished_message_is_sent_again_and_a_repeated_one_is_harmless(stack, start):
    api, worker = start({})
    client = stack.redis.client
    [worker_id] = client.smembers("tokenspool:ready:scripted")
    queue = f"tokenspool:queue:{worker_id}"
    with ThreadPoolExecutor(1) as pool:
        # Redis serves the client that has waited longest, so this one gets its turn at the worker's messages.
        stolen = pool.submit(client.brpop, queue, 25)
        while not stolen.done():
            watched = WatchedJob(api, max_tokens=20).wait_tokens()
    client.lpush(queue, stolen.result()[1], stolen.result()[1])

    assert watched.assert_whole()["attempt"] == 1
    wait_until(lambda: not client.exists(queue))
    assert api.run()["worker"] == worker.name
    assert api.get(watched.job)["attempt"] == 1


def test_a_log_that_lost_its_tail_ends_its_streams_with_an_error_and_the_job_still_ends_whole(stack, start):
    stack.redis.client.config_set("appendfsync", "always")
    api, _ = start({})
    watched = WatchedJob(api, max_tokens=250).wait_tokens()
    files, backup = stack.folder / "redis" / "appendonlydir", stack.folder / "backup"
    shutil.copytree(files, backup)
    kept = api.get(watched.job)["last_event_id"]
    wait_until(lambda: len(watched.logged) > kept + 5)
    stack.redis.kill()
    shutil.copytree(backup, files, dirs_exist_ok=True)
    stack.redis.start()

    assert watched.ending().data["error"]["code"] == "stream_diverged"
    watched.assert_exact_so_far()
    assert api.wait_job(watched.job)["text"] == text_of(api.events(watched.job)) == watched.expected
    # The log has grown past the reader's last event again, but that number now names another.
    [refusal] = api.events(watched.job, headers={"Last-Event-ID": str(watched.logged[-1].id)})
    assert refusal.data["error"]["code"] == "stream_diverged"


def test_processes_that_start_before_redis_wait_for_it(stack):
    stack.redis.kill()
    api, worker = stack.api(wait=False), stack.worker(wait=False)
    for process in (api, worker):
        process.wait_for(lambda process=process: "Waiting for Redis" in process.log, "it waits for Redis")
    stack.redis.start()
    worker.wait_ready()
    assert api.wait_ready().run()["status"] == "completed"
