"""Background duties. Every API process runs them all; their state is in Redis, so none is a singleton."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

from tokenspool_shared.store.database import StoreUnavailable

logger = logging.getLogger(__name__)


class Housekeeping:
    def __init__(self) -> None:
        self._duties: list[asyncio.Task[None]] = []
        self._errands: set[asyncio.Task[None]] = set()

    def keep(self, name: str, duty: Coroutine[Any, Any, None]) -> None:
        """Run a duty until the process stops."""
        self._duties.append(asyncio.create_task(duty, name=name))

    def repeat(self, name: str, interval: float, round_: Callable[[], Awaitable[bool]]) -> None:
        """Run a round every `interval` seconds, or at once while it answers that more is due."""

        async def rounds() -> None:
            while True:
                more = False
                try:
                    more = await round_()
                except StoreUnavailable:
                    pass
                except Exception:
                    logger.exception("A round of %s failed", name)
                await asyncio.sleep(0 if more else interval)

        self.keep(name, rounds())

    def errand(self, name: str, action: Callable[[], Awaitable[object]]) -> None:
        """Do one thing apart from the request that wants it, waiting out an outage of Redis."""

        async def persist() -> None:
            while True:
                try:
                    await action()
                except StoreUnavailable:
                    await asyncio.sleep(0.5)
                else:
                    return

        task = asyncio.create_task(persist(), name=name)
        self._errands.add(task)
        task.add_done_callback(self._errands.discard)

    async def stop(self) -> None:
        if self._errands:
            await asyncio.wait(self._errands, timeout=1)
        tasks = [*self._duties, *self._errands]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
