import pytest

from tokenspool_shared.errors import StartError
from tokenspool_shared.settings.model import ModelSettings
from tokenspool_worker.engines.transformers.cache import MB, CachePlan, CacheRoom, plan_cache


def plan(context=1024, **settings):
    """A page of 16 tokens takes a megabyte."""
    return plan_cache(ModelSettings(**settings), CacheRoom(100 * MB, 200 * MB), context, 16, MB // 16)


def test_the_default_budget_is_the_devices_but_no_more_than_the_slots_can_use():
    assert plan() == CachePlan(100, 1024, 100 * MB)
    assert plan(slots=1) == CachePlan(64, 1024, 64 * MB)


def test_the_models_context_is_lowered_aloud_when_one_sequence_would_not_fit(caplog):
    assert plan(kv_cache_mb=10) == CachePlan(10, 160, 10 * MB)
    assert "lowered to 160" in caplog.text


@pytest.mark.parametrize(("context", "kv_cache_mb"), [(2048, 127), (4096, None)])
def test_a_chosen_context_that_cannot_fit_stops_the_start(context, kv_cache_mb):
    settings = ModelSettings(context=context, kv_cache_mb=kv_cache_mb)
    with pytest.raises(StartError, match=f"needs {context // 16} MB"):
        plan_cache(settings, CacheRoom(100 * MB, 200 * MB), context, 16, MB // 16)


def test_a_chosen_context_stretches_the_default_budget():
    assert plan_cache(ModelSettings(context=2048), CacheRoom(100 * MB, 200 * MB), 2048, 16, MB // 16).pages == 128


def test_gpus_with_nearly_the_same_free_memory_serve_one_context():
    def context(free):
        room = CacheRoom(free * MB, free * MB, from_free_memory=True)
        return plan_cache(ModelSettings(), room, 40_000, 16, MB // 16).context

    assert {context(free) for free in (1680, 1688, 1704)} == {24_576}
    assert context(2600) == 40_000
    assert all(2 / 3 * 16 * free < context(free) <= 16 * free for free in range(1, 2500, 7))
