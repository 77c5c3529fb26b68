from tests.support.fleet import ADMIN_KEY, admin, ok, workers
from tests.support.processes import wait_until
from tests.support.scripted_engine import told
from tests.support.stack import text_of
from tests.support.watched_job import WatchedJob

CHECKPOINT = {"engine_option": {"defaults": '{"temperature": 0.6, "top_k": 20, "max_tokens": 500}'}}


def tell(api, **body):
    return api.run("[tell:1]", **body)["text"]


def test_the_request_outranks_the_stored_config_which_outranks_the_checkpoint(start):
    api, worker = start(CHECKPOINT, api={"admin_key": ADMIN_KEY})
    assert workers(api)[worker.name]["details"]["sampling_defaults"]["temperature"] == 0.6
    assert api.http.post("/v1/responses", json={"input": "[say:a]"}).json()["temperature"] == 0.6
    assert "temperature=0.6, top_k=20, max_tokens=500" in worker.log
    assert tell(api) == told(0.6, 20, 1)
    assert tell(api, temperature=0) == told(0, 20, 1)
    assert tell(api, top_p=0.5) == told(0.6, 20, 0.5)
    assert tell(api, top_k=0) == tell(api, top_k=-1) == told(0.6, 0, 1)
    assert api.run(max_tokens=None)["usage"]["completion_tokens"] == 500
    assert api.run(max_tokens=600)["usage"]["completion_tokens"] == 600

    ok(admin(api, "PATCH", "/models/scripted/config", {"defaults": {"temperature": 0, "top_p": 0.8}}))
    assert tell(api) == told(0, 20, 0.8)
    assert tell(api, temperature=1) == told(1, 20, 0.8)


def test_a_job_keeps_its_first_values_wherever_its_worker_dies(stack, start):
    api, first = start(CHECKPOINT, lease=1.5)
    begun = WatchedJob(api, "[pace:0.02][tell:30]", max_tokens=400).wait_tokens()
    silent = WatchedJob(api, "[prefill:3][tell:1]")
    wait_until(lambda: silent.workers)
    first.kill()
    assert not text_of(silent.events)
    stack.worker(engine_option={"defaults": '{"temperature": 0.3, "top_p": 0.5}'}, lease=10)

    assert begun.ending().type == silent.ending().type == "done"
    assert len(begun.workers) == len(silent.workers) == 2
    assert text_of(begun.events) == told(0.6, 20, 1) * 30
    assert text_of(silent.events) == told(0.6, 20, 1)
    assert tell(api) == told(0.3, 0, 0.5)


def test_a_job_that_starts_over_on_other_weights_with_the_setting_off_keeps_its_values(stack, start):
    api, first = start(CHECKPOINT)
    unread = api.submit("[pace:0.01][tell:30]", max_tokens=400)
    wait_until(lambda: stack.redis.client.strlen(f"tokenspool:job-text:{unread['id']}"))
    first.terminate()
    heir = stack.worker(engine_option=CHECKPOINT["engine_option"] | {"fingerprint": "other"}, checkpoint_defaults=False)

    # Reading any sooner could count as having seen the old text.
    wait_until(lambda: stack.redis.client.hget(f"tokenspool:job:{unread['id']}", "status") == "completed")
    job = api.get(unread)
    assert (job["worker"], job["text"]) == (heir.name, told(0.6, 20, 1) * 30)
    assert tell(api) == told(1, 0, 1)
