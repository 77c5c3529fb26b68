import os

import pytest


@pytest.fixture(autouse=True)
def alone(tmp_path, monkeypatch):
    """No variable, `.env` or `tokenspool.toml` of the developer's reaches a test."""
    for name in [name for name in os.environ if name.upper().startswith("TOKENSPOOL_")]:
        monkeypatch.delenv(name)
    monkeypatch.chdir(tmp_path)
