import pytest

from tests.support.stack import SMALL_MODEL, Stack


@pytest.fixture
def stack(tmp_path):
    """An empty Redis, to start processes on."""
    with Stack(tmp_path) as stack:
        yield stack


@pytest.fixture(scope="session")
def scripted(tmp_path_factory):
    """An API with one scripted worker for the model `scripted`, shared by tests that break nothing."""
    with Stack(tmp_path_factory.mktemp("scripted")) as stack:
        worker = stack.worker(wait=False)
        api = stack.api()
        worker.wait_ready()
        yield api


@pytest.fixture(scope="session")
def real(tmp_path_factory):
    """An API with one worker for `SMALL_MODEL`, shared by tests that break nothing."""
    with Stack(tmp_path_factory.mktemp("real")) as stack:
        worker = stack.worker(SMALL_MODEL, engine="transformers", kv_cache_mb=512, wait=False)
        api = stack.api()
        worker.wait_ready()
        yield api
