import pytest

from tests.worker.checkpoints.mock_hub import serve_hub
from tests.worker.engines.conformance.tiny_model import write_tiny_model


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with serve_hub(monkeypatch, tmp_path / "home") as hub:
        yield hub
