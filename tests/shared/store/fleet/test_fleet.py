"""Calls whose repeat, after a lost reply, would otherwise count or act twice."""

from tests.support.direct_store import MODEL
from tests.support.proxy import Proxy
from tokenspool_shared.settings.store import StoreSettings
from tokenspool_shared.store.database import AsyncDatabase
from tokenspool_shared.store.fleet.access import AccessStore
from tokenspool_shared.store.fleet.store import FleetStore
from tokenspool_shared.workers import Command, CommandResult, WorkerReport


async def test_a_request_whose_reply_was_lost_is_counted_once(server):
    with Proxy(server.port) as proxy:
        database = AsyncDatabase(StoreSettings(redis_url=proxy.redis_url, redis_timeout=60))
        access = AccessStore(database)
        assert await access.spend("ann", 3) == 0
        for _ in range(2):
            proxy.lose_next_reply()
            assert await access.spend("ann", 3) == 0
        assert proxy.lost_replies == 2
        assert await access.spend("ann", 3) > 0
        await database.close()


def test_a_command_that_was_carried_out_is_not_sent_again(store):
    worker, fleet, command = store.worker("a"), FleetStore(store.async_database), Command(id="1", action="load")
    store.run(fleet.command("a", command))
    assert worker.sync().command == command
    fields = {"id": "a", "name": "a", "model": MODEL, "engine": "none", "state": "ready", "slots": 1}
    worker.claims.sync(WorkerReport(**fields, last_command=CommandResult(id="1")), {})

    assert store.run(fleet.command("a", command)) == "sent"
    assert worker.sync().command is None
