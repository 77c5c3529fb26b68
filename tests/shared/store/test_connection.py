"""The checks that a process makes of Redis at its start."""

import pytest

from tokenspool_shared.errors import StartError
from tokenspool_shared.settings.store import StoreSettings
from tokenspool_shared.store.connection import FORMAT_VERSION, wait_for_redis


def test_data_of_a_later_format_stops_the_start(store, server):
    store.client.set("tokenspool:format", FORMAT_VERSION + 1)
    with pytest.raises(StartError, match="Upgrade"):
        wait_for_redis(StoreSettings(redis_url=server.url))


def test_a_redis_that_could_lose_jobs_gets_a_warning(store, server, caplog):
    store.client.config_set("maxmemory-policy", "allkeys-lru")
    wait_for_redis(StoreSettings(redis_url=server.url))
    store.client.config_set("maxmemory-policy", "noeviction")
    assert "appendonly yes" in caplog.text
    assert "noeviction" in caplog.text
