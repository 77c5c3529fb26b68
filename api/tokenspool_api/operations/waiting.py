"""Holding a request open for a change that goes on without it."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TypeVar

from starlette.requests import Request

from tokenspool_api.services import services_of
from tokenspool_api.sse import while_connected

T = TypeVar("T")

RESPOND_ASYNC = {
    "name": "Prefer",
    "in": "header",
    "description": "`respond-async` answers 202 at once, without waiting for the end.",
    "schema": {"type": "string"},
}


async def result_of(request: Request, wait: Callable[[], Awaitable[T]]) -> T | None:
    """None where the client prefers not to wait, or this process is stopping."""
    if "respond-async" in request.headers.get("prefer", "").lower():
        return None
    relay, waiting = services_of(request).relay, asyncio.ensure_future(wait())
    try:
        async with while_connected(request.receive):
            while not (waiting.done() or relay.draining):
                await asyncio.wait([waiting], timeout=0.5)
        return waiting.result() if waiting.done() else None
    finally:
        waiting.cancel()
