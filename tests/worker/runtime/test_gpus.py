import pytest

from tests.worker.runtime import fake_nvml
from tokenspool_shared.workers import Gpu
from tokenspool_worker.runtime import gpus


@pytest.fixture
def two_cards(monkeypatch):
    monkeypatch.setattr(gpus, "pynvml", fake_nvml)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


def test_each_card_gives_the_figures_that_it_has(two_cards):
    first = Gpu(index=0, name="Card 0", utilization=0.4, memory_used_bytes=2**30, memory_total_bytes=2**32)
    assert gpus.Gpus().read() == [first, Gpu(index=1, name="Card 1")]


@pytest.mark.parametrize(
    ("visible", "indexes"), [("1", [1]), ("1, 0", [0, 1]), ("GPU-1abc-def", [1]), ("GPU-1a", [1]), ("", []), ("-1", [])]
)
def test_only_visible_cards_are_reported(two_cards, monkeypatch, visible, indexes):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert [gpu.index for gpu in gpus.Gpus().read()] == indexes


def test_without_a_driver_there_are_no_cards(two_cards, monkeypatch):
    def no_driver():
        raise fake_nvml.NVMLError("Driver Not Loaded")

    monkeypatch.setattr(fake_nvml, "nvmlInit", no_driver)
    assert gpus.Gpus().read() == []
