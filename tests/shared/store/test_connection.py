"""The checks that a process makes of Redis at its start."""

import pytest

from tests.support.stack import Stack
from tokenspool_shared.errors import StartError
from tokenspool_shared.settings.store import StoreSettings
from tokenspool_shared.store.connection import FORMAT_VERSION, wait_for_redis


def test_data_of_a_later_format_stops_the_start(store, server):
    store.client.set("tokenspool:format", FORMAT_VERSION + 1)
    with pytest.raises(StartError, match="Upgrade"):
        wait_for_redis(StoreSettings(redis_url=server.url))


def test_a_server_that_refuses_the_stores_scripts_stops_the_start(tmp_path):
    with Stack(tmp_path, "--rename-command", "EVAL", "") as stack, pytest.raises(StartError, match="declares no keys"):
        wait_for_redis(StoreSettings(redis_url=stack.redis.url))


def test_a_redis_that_could_lose_jobs_gets_a_warning(store, server, caplog):
    store.client.config_set("maxmemory-policy", "allkeys-lru")
    wait_for_redis(StoreSettings(redis_url=server.url))
    store.client.config_set("maxmemory-policy", "noeviction")
    assert "appendonly yes" in caplog.text
    assert "noeviction" in caplog.text
