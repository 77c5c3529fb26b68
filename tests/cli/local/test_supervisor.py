import os
import sys
from pathlib import Path

import psutil
import pytest

from tests.cli.running import running
from tests.support.processes import wait_until
from tokenspool.local.data_folder import locked_folder
from tokenspool.local.private_redis import default_fsync
from tokenspool.local.supervisor import Service, Supervisor
from tokenspool_shared.errors import StartError

STUBBORN = "trap '' TERM; sleep 600 & echo $! > pid.new; mv pid.new pid; wait"


def shell(name, script, **options):
    return Service(name, ("sh", "-c", script), **options)


@pytest.fixture
def said():
    return []


@pytest.fixture
def supervisor(said, tmp_path):
    with locked_folder(tmp_path / "data") as folder:
        yield Supervisor(0.2, folder.lock_fd, said.append)


def test_a_service_that_ignores_sigterm_is_killed_with_what_it_spawned(supervisor):
    with supervisor:
        supervisor.start(shell("Stubborn", STUBBORN)).has_been_ready = True
        supervisor.run_until(Path("pid").exists)
        spawned = psutil.Process(int(Path("pid").read_text()))
    wait_until(lambda: not running([spawned]))


def test_a_service_that_was_ready_is_restarted_without_limit(supervisor, said):
    with supervisor:
        supervisor.start(shell("Flaky", "exit 1")).has_been_ready = True
        supervisor.run_until(lambda: len(said) == 4)
    assert set(said) == {"Flaky exited with status 1. Starting it again."}


def test_a_service_that_dies_before_it_is_ever_ready_is_given_up_on(supervisor):
    with supervisor:
        supervisor.start(shell("Hungry", "kill -9 $$"))
        with pytest.raises(StartError, match=r"Hungry was ended by signal 9.*3 times.*out of memory"):
            supervisor.run_until(lambda: False)


def test_an_optional_service_is_done_without(supervisor, said):
    with supervisor:
        child = supervisor.start(shell("Extra", "exit 2", optional=True))
        supervisor.run_until(lambda: child.given_up)
    assert said == ["Extra cannot start, for the reason above. Carrying on without it."]


@pytest.mark.parametrize(
    ("seconds", "cheap"), [([0.0002] * 9, True), ([0.5] + [0.0002] * 8, True), ([0.004] * 9, False)]
)
def test_the_disk_is_judged_by_its_usual_sync(monkeypatch, tmp_path, seconds, cheap):
    syncs = []
    monkeypatch.setattr(os, "fsync", lambda _: syncs.append(seconds[len(syncs)]))
    monkeypatch.setattr("time.perf_counter", lambda: sum(syncs))
    assert default_fsync(tmp_path, model_on_cpu=False) == ("always" if cheap else "everysec")
    assert default_fsync(tmp_path, model_on_cpu=True) == "everysec"


def test_a_data_folder_that_cannot_be_made_is_named():
    with pytest.raises(StartError, match="--data-dir"), locked_folder(Path(sys.executable) / "data"):
        pass
