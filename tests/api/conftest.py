import pytest

from tests.api.batches.batching import Batches
from tests.support.stack import Stack


@pytest.fixture(scope="session")
def bulk_stack(tmp_path_factory):
    """For tests of batches and webhooks that break nothing. Webhooks may reach the receivers on loopback."""
    with Stack(tmp_path_factory.mktemp("bulk")) as stack:
        worker = stack.worker(wait=False, slots=8)
        stack.main_api = stack.api(webhook_allow="127.0.0.1", webhook_backoff="0.1,0.2", default_model="scripted")
        worker.wait_ready()
        yield stack


@pytest.fixture
def api(bulk_stack):
    return bulk_stack.main_api


@pytest.fixture
def batches(api):
    return Batches(api)
