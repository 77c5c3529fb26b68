import pytest

from tokenspool_worker.engines.transformers.cores import usable_cores


@pytest.mark.parametrize(("quota", "cores"), [("50000 100000\n", 1), ("150000 100000\n", 2), ("max 100000\n", 8)])
def test_a_containers_quota_limits_the_threads(tmp_path, monkeypatch, quota, cores):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: set(range(8)), raising=False)
    (tmp_path / "cpu.max").write_text(quota)
    assert usable_cores(16, tmp_path / "cpu.max") == cores
