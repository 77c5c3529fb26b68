import signal
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from tests.support.fleet import ADMIN, ADMIN_KEY, ENDLESS, admin, models, ok, refusal, workers
from tests.support.processes import wait_until
from tests.support.scripted_engine import expected_text
from tests.support.stack import text_of

CONFIG, RELOAD = "/models/scripted/config", "/models/scripted/reload"
LONG = {"prompt": "[pace:0.02]", "max_tokens": 200}


def start(stack, *settings):
    """An API, and workers `a`, `b` and so on."""
    started = [stack.worker(wait=False, **{"name": name} | each) for name, each in zip("abc", settings, strict=False)]
    return stack.api(admin_key=ADMIN_KEY), *(worker.wait_ready() for worker in started)


def running(api, count, **body):
    jobs = [api.submit(**LONG | body, seed=seed) for seed in range(count)]
    return [api.until(job, lambda job: job["text"]) for job in jobs]


def assert_whole(api, jobs):
    for seed, job in enumerate(jobs):
        events = list(api.events(job))
        assert (text_of(events), events[-1].data["status"]) == (expected_text(seed, LONG["max_tokens"]), "completed")


def each_worker(api, field):
    return [worker[field] for worker in workers(api).values()]


def ended_reload(api):
    return wait_until(lambda: (now := ok(admin(api, "GET", RELOAD)))["status"] in ("completed", "failed") and now)


def test_a_reload_takes_one_worker_at_a_time_and_loses_no_job(stack):
    slow = {"engine_option": {"load_seconds": 0.5}}
    api, *_ = start(stack, slow, slow)
    ok(admin(api, "PATCH", CONFIG, {"load": {"slots": 5}}))
    jobs, ready = running(api, 4), set()
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(admin, api, "POST", RELOAD)
        wait_until(lambda: ready.add(each_worker(api, "state").count("ready")) or reply.done())
    assert min(ready) == 1
    assert ok(reply.result()).items() >= {"status": "completed", "reloaded": 2, "pending": 0}.items()
    assert each_worker(api, "slots") == [5, 5]
    assert_whole(api, jobs)


def test_a_reload_outlives_its_client_and_its_api_process(stack):
    slow = {"engine_option": {"load_seconds": 1.5}}
    api, _, last = start(stack, slow, slow)
    ok(admin(api, "PATCH", CONFIG, {"load": {"slots": 5}}))
    with pytest.raises(httpx.ReadTimeout):
        api.http.post(f"/admin{RELOAD}", headers=ADMIN, timeout=1)
    wait_until(lambda: admin(api, "GET", RELOAD).is_success)
    # A worker that is only silent holds the reload up, and does not fail it.
    last.signal(signal.SIGSTOP)
    for method, path, body in (
        ("POST", RELOAD, None),
        ("PATCH", CONFIG, {"slots": 6}),
        ("POST", "/workers/a/drain", None),
    ):
        assert refusal(admin(api, method, path, body)) == (409, "reload_in_progress")
    api.kill()
    last.signal(signal.SIGCONT)
    api = stack.api(admin_key=ADMIN_KEY)
    assert ended_reload(api)["status"] == "completed"
    assert each_worker(api, "slots") == [5, 5]


def test_a_failed_load_restores_the_model_and_its_stored_config(stack):
    api, _, second = start(stack, {}, {})
    ok(admin(api, "PATCH", CONFIG, {"load": {"slots": 5}}))
    ok(admin(api, "POST", RELOAD))
    ok(admin(api, "PATCH", CONFIG, {"defaults": {"top_k": 9}, "load": {"slots": 6, "revision": "broken"}}))
    jobs = running(api, 4)
    response = admin(api, "POST", RELOAD)
    assert refusal(response) == (422, "load_failed")
    assert "The scripted model is broken" in response.text
    assert second.log.count("Loading scripted") == 2
    config = {"model": "scripted", "defaults": {"top_k": 9}, "load": {"slots": 5}, "reload_required": False}
    assert ok(admin(api, "GET", CONFIG)) == config
    assert_whole(api, jobs)
    stack.worker(name="c")
    assert (each_worker(api, "state"), each_worker(api, "slots")) == (["ready"] * 3, [5] * 3)


def test_workers_that_were_done_go_back_when_a_later_one_fails(stack):
    api, first, _ = start(stack, {}, {"trust_remote_code": True})
    ok(admin(api, "PATCH", CONFIG, {"load": {"revision": "v2"}}))
    assert admin(api, "POST", RELOAD, Prefer="respond-async").status_code == 202
    reload = ended_reload(api)
    assert (reload["status"], "--trust-remote-code" in reload["error"]) == ("failed", True)
    assert first.log.count("Loading scripted") == 3
    assert [options["revision"] for options in each_worker(api, "load_options")] == [None, None]


def test_a_worker_that_dies_while_loading_fails_the_reload(stack):
    api, worker = start(stack, {"engine_option": {"load_seconds": 2}, "lease": 1})
    ok(admin(api, "PATCH", CONFIG, {"load": {"slots": 5}}))
    ok(admin(api, "POST", RELOAD, Prefer="respond-async"))
    wait_until(lambda: worker.log.count("Loading scripted") == 2)
    worker.kill()
    assert "stopped while it was loading" in ended_reload(api)["error"]
    assert ok(admin(api, "GET", CONFIG))["load"] == {}


def test_a_drained_worker_hands_over_and_rests_until_it_is_told_to_load(stack):
    api, *_ = start(stack, {}, {})
    jobs = [*running(api, 2), *(api.submit(**ENDLESS) for _ in range(2))]
    assert ok(admin(api, "POST", "/workers/a/drain"))["state"] == "draining"
    for job in jobs[2:]:
        api.until(job, lambda job: (job["status"], job["worker"]) == ("running", "b"))
    assert_whole(api, jobs[:2])
    assert ok(admin(api, "POST", RELOAD))["reloaded"] == 1
    assert (api.run()["worker"], models(api)["scripted"]["workers"]) == ("b", 1)
    assert ok(admin(api, "POST", "/workers/a/load"))["state"] == "ready"
    assert api.run()["worker"] == "a"


def test_a_worker_switches_models_and_keeps_the_old_one_if_that_fails(stack):
    api, _ = start(stack, {})
    jobs = running(api, 2, model="scripted")
    assert refusal(admin(api, "POST", "/workers/a/load", {"model": "broken"})) == (422, "load_failed")
    assert (each_worker(api, "model"), list(models(api))) == (["scripted"], ["scripted"])
    report = ok(admin(api, "POST", "/workers/a/load", {"model": "org/new", "served_name": "new"}))
    assert (report["model"], report["state"]) == ("new", "ready")
    assert api.run(model="new")["status"] == "completed"
    assert models(api)["scripted"]["workers"] == 0
    ok(admin(api, "POST", "/workers/a/load", {"model": "scripted"}))
    assert_whole(api, jobs)


def test_workers_of_one_name_are_told_apart_by_id(stack):
    api, *_ = start(stack, {}, {"name": "a"})
    assert refusal(admin(api, "POST", "/workers/a/drain")) == (409, "worker_ambiguous")
    assert ok(admin(api, "POST", f"/workers/{workers(api)['a']['id']}/drain"))["state"] == "draining"
    assert api.http.get("/metrics").text.count("tokenspool_worker_slots{") == 2
