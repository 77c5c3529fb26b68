import pytest

from tests.worker.checkpoints.mock_hub import serve_hub


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with serve_hub(monkeypatch, tmp_path / "home") as hub:
        yield hub


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    from tests.worker.engines.conformance.tiny_model import write_tiny_model

    return write_tiny_model(tmp_path_factory.mktemp("tiny"))
