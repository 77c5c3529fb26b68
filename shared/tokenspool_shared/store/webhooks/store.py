"""Webhooks that wait to be delivered. A subject is the finished job or batch that one carries."""

import secrets

from tokenspool_shared.jobs import Delivery
from tokenspool_shared.store.core import Reply, Script, key
from tokenspool_shared.store.database import AsyncDatabase


class Due(Reply):
    """The subjects that are due, and the seconds until the next is."""

    ids: list[str]
    wait: float | None = None


_CLAIM = Script[Due]("webhooks.store.claim")
_SETTLE = Script[None]("webhooks.store.settle")


class WebhookStore:
    def __init__(self, database: AsyncDatabase) -> None:
        self._database = database

    async def claim(self, most: int, lease: float) -> Due:
        return await self._database.run(_CLAIM, {"most": most, "lease": lease})

    async def settle(self, subject_id: str, delivery: Delivery | None, retry_in: float | None = None) -> None:
        stored = delivery.to_json() if delivery else None
        await self._database.run(_SETTLE, {"id": subject_id, "delivery": stored, "retry_in": retry_in})

    async def root_secret(self) -> bytes:
        """The secret behind all signatures: made on first use, and the same for every process."""
        while not (stored := await self._database.command("GET", key("webhook-root-secret"))):
            await self._database.command("SETNX", key("webhook-root-secret"), secrets.token_urlsafe(32))
        return bytes(stored)
