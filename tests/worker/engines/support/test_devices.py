import psutil
import pytest
import torch

from tests.support.processes import wait_until
from tokenspool_worker.engines.support.devices import end_openmp_threads, usable_cores


@pytest.mark.parametrize(("quota", "cores"), [("50000 100000\n", 1), ("150000 100000\n", 2), ("max 100000\n", 8)])
def test_a_containers_quota_limits_the_threads(tmp_path, monkeypatch, quota, cores):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: set(range(8)), raising=False)
    (tmp_path / "cpu.max").write_text(quota)
    assert usable_cores(16, tmp_path / "cpu.max") == cores


def test_a_dismissed_team_ends_and_comes_back_when_needed():
    def threads():
        return {thread.id for thread in psutil.Process().threads()}

    usual = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        end_openmp_threads()
        before = threads()
        assert torch.ones(2**20).sum() == 2**20
        team = threads() - before
        end_openmp_threads()
        wait_until(lambda: team - threads(), what="the team ends")
        assert torch.ones(2**20).sum() == 2**20
    finally:
        torch.set_num_threads(usual)
