import pytest

from tests.support.fleet import ADMIN_KEY
from tests.support.stack import SMALL_MODEL, TOOL_MODEL, Stack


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


@pytest.fixture(scope="session")
def tool_model(tmp_path_factory):
    """An API with one greedy worker for `TOOL_MODEL`, shared by tests that break nothing."""
    with Stack(tmp_path_factory.mktemp("tool_model")) as stack:
        worker = stack.worker(TOOL_MODEL, engine="transformers", context=4096, kv_cache_mb=512, wait=False)
        # llm-comply objects to the repeated `sequence_number` of a keep-alive, which a busy machine would bring about.
        api = stack.api(keep_alive=300, header_wait=300, key=ADMIN_KEY, env={"TOKENSPOOL_ADMIN_KEY": ADMIN_KEY})
        worker.wait_ready()
        api.http.patch(f"/admin/models/{TOOL_MODEL}/config", json={"defaults": {"temperature": 0}}).raise_for_status()
        yield api
