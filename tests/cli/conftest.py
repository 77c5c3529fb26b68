import pytest

from tests.cli.isolation import alone  # noqa: F401
from tests.cli.running import Up


@pytest.fixture
def up(tmp_path):
    started = []

    def up(**settings):
        started.append(Up(tmp_path, **settings))
        return started[-1]

    yield up
    for process in started:
        process.close()


@pytest.fixture
def api(scripted, monkeypatch, alone):  # noqa: F811
    """The shared scripted API, which client commands then call."""
    monkeypatch.setenv("TOKENSPOOL_URL", scripted.url)
    return scripted
