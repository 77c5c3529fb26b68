"""The batches that this API process drives. Each is held under a lease, and passes to another process without it."""

import asyncio
import logging
from contextlib import suppress

from tokenspool_api.batches.driver import Driver
from tokenspool_api.batches.pacer import Pacer
from tokenspool_api.services import Services
from tokenspool_shared.store.batches.records import BatchRecord
from tokenspool_shared.store.batches.store import UNCLAIMED, BatchStore, outbox_of
from tokenspool_shared.store.database import StoreUnavailable

logger = logging.getLogger(__name__)

_CLAIMS_AT_ONCE = 8
# Each validation remembers every `custom_id` of its file.
_VALIDATIONS_AT_ONCE = 4


class Drivers:
    def __init__(self, services: Services) -> None:
        self._services = services
        self._store = BatchStore(services.database)
        self._pacer = Pacer()
        self._validating = asyncio.Semaphore(_VALIDATIONS_AT_ONCE)
        self._by_outbox: dict[str, tuple[Driver, asyncio.Task[None]]] = {}
        self._unclaimed = asyncio.Event()

    async def listen(self) -> None:
        with self._services.subscriber.outboxes() as listener:
            while True:
                names = {name.decode() for name in await listener.receive()}
                if listener.stale:
                    listener.stale, names = False, {UNCLAIMED, *self._by_outbox}
                if UNCLAIMED in names:
                    self._unclaimed.set()
                for name in names & self._by_outbox.keys():
                    self._by_outbox[name][0].wake()

    async def beat(self) -> bool:
        """Renew leases, start a driver for each batch gained, and wait until that is due again."""
        lease = self._services.settings.lease
        self._unclaimed.clear()
        lost, gained = await self._store.claim(self._held(), lease, _CLAIMS_AT_ONCE)
        for batch_id in (*lost, *(batch.id for batch in gained)):
            if running := self._by_outbox.pop(outbox_of(batch_id), None):
                running[1].cancel()
        for batch in gained:
            driver = Driver(self._services, batch, self._pacer, self._validating)
            self._by_outbox[outbox_of(batch.id)] = driver, asyncio.create_task(self._drive(driver), name=batch.id)
        if len(gained) < _CLAIMS_AT_ONCE:
            with suppress(TimeoutError):
                async with asyncio.timeout(lease / 4):
                    await self._unclaimed.wait()
        return True

    async def hand_over_at_exit(self) -> None:
        """Runs until it is cancelled, and then lets other processes take the batches without waiting out a lease."""
        try:
            await asyncio.Future()
        finally:
            held, tasks = self._held(), [task for _, task in self._by_outbox.values()]
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
            if held:
                with suppress(StoreUnavailable, TimeoutError):
                    await asyncio.wait_for(self._store.release(held), 0.5)

    def _held(self) -> list[BatchRecord]:
        return [driver.batch for driver, _ in self._by_outbox.values()]

    async def _drive(self, driver: Driver) -> None:
        """A driver that stops early is not renewed, so the batch gets a new one, which starts from the store."""
        try:
            await driver.run()
        except StoreUnavailable:
            logger.debug("A batch waits for Redis", extra={"batch_id": driver.batch.id})
        finally:
            name = outbox_of(driver.batch.id)
            if name in self._by_outbox and self._by_outbox[name][0] is driver:
                del self._by_outbox[name]
