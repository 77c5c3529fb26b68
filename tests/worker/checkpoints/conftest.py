import pytest

from tests.worker.checkpoints.mock_hub import serve_hub


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with serve_hub(monkeypatch, tmp_path / "home") as hub:
        yield hub
