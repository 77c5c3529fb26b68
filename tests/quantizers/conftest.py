import pytest

from tests.conformance.tiny_model import write_tiny_model
from tests.loading.mock_hub import serve_hub


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with serve_hub(monkeypatch, tmp_path / "home") as hub:
        yield hub
