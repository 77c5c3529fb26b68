import pytest

from tests.support.proxy import Proxy


@pytest.fixture
def start(stack):
    """Start an API and one worker for each set of settings, side by side. Gives the API and then the workers."""

    def start(*workers, api=None, **shared):
        processes = [stack.api(wait=False, **shared | (api or {}))]
        processes += [stack.worker(wait=False, **shared | settings) for settings in workers]
        return [process.wait_ready() for process in processes]

    return start


@pytest.fixture
def proxy(stack):
    with Proxy(stack.redis.port) as proxy:
        yield proxy
