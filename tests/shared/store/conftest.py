import pytest

from tests.support.direct_store import DirectStore
from tests.support.processes import RedisServer


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    server = RedisServer(tmp_path_factory.mktemp("redis"), "--appendonly", "no")
    yield server
    server.close()


@pytest.fixture
def store(server):
    store = DirectStore(server)
    yield store
    store.close()
