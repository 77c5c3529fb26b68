"""Background duties. Every API process runs them all; their state is in Redis, so none is a singleton."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Collection, Coroutine
from contextlib import suppress
from typing import Any

from tokenspool_shared.errors import StoreUnavailable

logger = logging.getLogger(__name__)

_RESTART_S = 0.5


class Housekeeping:
    def __init__(self) -> None:
        self._duties: list[asyncio.Task[None]] = []
        self._tasks: set[asyncio.Task[None]] = set()
        self._stopping = False

    def keep(self, name: str, duty: Callable[[], Coroutine[Any, Any, None]]) -> None:
        """Run a duty until the process stops. One that ends before then, in whatever way, is started again."""

        def restart(task: asyncio.Task[None]) -> None:
            if not self._stopping:
                self._duties.remove(task)
                logger.error("The duty %r ended", name, exc_info=None if task.cancelled() else task.exception())
                task.get_loop().call_later(_RESTART_S, self.keep, name, duty)

        if not self._stopping:
            self._duties.append(asyncio.create_task(duty(), name=name))
            self._duties[-1].add_done_callback(restart)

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

        self.keep(name, rounds)

    def start_task(self, name: str, action: Callable[[], Awaitable[object]]) -> None:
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
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def stop(self) -> None:
        self._stopping = True
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=1)
        await cancel_all([*self._duties, *self._tasks])


async def cancel_all(tasks: Collection[asyncio.Task[None]]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


async def wait_at_most(event: asyncio.Event, seconds: float) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
