"""Sharing the event loop with the streams that it relays."""

import asyncio
import time

_SLICE_S = 0.001


class Pacer:
    """However many batches are busy, together they hold the loop for about one slice a turn."""

    def __init__(self) -> None:
        self._turn = asyncio.Lock()
        self._since = 0.0

    async def pause_if_due(self) -> None:
        if time.monotonic() - self._since > _SLICE_S:
            async with self._turn:
                await asyncio.sleep(0)
            self._since = time.monotonic()
