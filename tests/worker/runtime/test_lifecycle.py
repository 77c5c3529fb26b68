import itertools
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.fleet import ADMIN_KEY, admin, ok, workers
from tests.support.processes import wait_until
from tokenspool_shared.settings.worker import WorkerSettings
from tokenspool_worker.runtime.lifecycle import Lifecycle, Stopping

RELOAD = ("loading", "ready", "draining")


def lifecycle_in(state, on_change=lambda: None):
    lifecycle = Lifecycle(WorkerSettings(model="scripted"), on_change)
    for step in RELOAD[1 : RELOAD.index(state) + 1]:
        lifecycle.change(state=step)
    return lifecycle


@pytest.fixture
def eager_thread_switches():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    yield
    sys.setswitchinterval(interval)


def test_a_reload_goes_once_around_and_announces_each_change():
    seen = []
    lifecycle = lifecycle_in("loading", lambda: seen.append(lifecycle.now.state))
    for state in ("ready", "draining", "draining", "loading", "loading", "ready"):
        lifecycle.change(state=state)
    assert seen == ["ready", "draining", "draining", "loading", "loading", "ready"]


@pytest.mark.parametrize(("old", "new"), [("loading", "draining"), ("ready", "loading"), ("draining", "ready")])
def test_no_state_can_be_skipped(old, new):
    lifecycle = lifecycle_in(old)
    before = lifecycle.now
    with pytest.raises(RuntimeError, match=f"from {old} to {new}"):
        lifecycle.change(state=new, keep={"job"})
    assert lifecycle.now is before


@pytest.mark.parametrize("state", RELOAD)
def test_a_stop_can_come_in_any_state_and_nothing_changes_after_it(state):
    lifecycle = lifecycle_in(state)
    lifecycle.change(state="stopping", keep={"job"})
    for fields in (*({"state": each} for each in RELOAD), {"keep": ()}, {"loop": None}):
        with pytest.raises(Stopping):
            lifecycle.change(**fields)
    assert (lifecycle.now.state, lifecycle.now.keep) == ("stopping", {"job"})


@pytest.mark.usefixtures("eager_thread_switches")
def test_a_stop_that_races_with_reloads_is_never_undone():
    def reload_again_and_again(lifecycle):
        for state in itertools.islice(itertools.cycle(RELOAD), 1_000_000):
            lifecycle.change(state=state, keep=())

    with ThreadPoolExecutor(1) as pool:
        for _ in range(300):
            began = threading.Event()
            lifecycle = lifecycle_in("loading", began.set)
            reloading = pool.submit(reload_again_and_again, lifecycle)
            began.wait()
            lifecycle.change(state="stopping", keep={"job"})
            assert isinstance(reloading.exception(), Stopping)
            assert (lifecycle.now.state, lifecycle.now.keep) == ("stopping", {"job"})


def test_a_worker_whose_load_ends_after_its_stop_never_serves(stack):
    api = stack.api(admin_key=ADMIN_KEY)
    worker = stack.worker(name="a", engine_option={"load_seconds": 1.5}, redis_timeout=20, grace_period=30)
    ok(admin(api, "POST", "/workers/a/load", Prefer="respond-async"))
    wait_until(lambda: worker.log.count("Loading scripted") == 2)
    # A frozen Redis holds up the worker's last heartbeat until the load has ended.
    stack.redis.signal(signal.SIGSTOP)
    worker.signal(signal.SIGTERM)
    wait_until(lambda: "given up, since the worker is stopping" in worker.log)
    stack.redis.signal(signal.SIGCONT)
    assert worker.wait() == 0
    assert worker.log.count("Serving scripted") == 1
    assert workers(api) == {}
