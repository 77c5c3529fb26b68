import pytest

from tests.cli.client.scripted_api import make_client
from tests.cli.isolation import alone  # noqa: F401


@pytest.fixture(params=["sync", "async"])
def connect(request):
    """Makes a `Client` in one run of the test, and an `AsyncClient` in the other."""
    clients = []

    def connect(*args, **kwargs):
        clients.append(make_client(request.param, *args, **kwargs))
        return clients[-1]

    yield connect
    for client in clients:
        client.close()
