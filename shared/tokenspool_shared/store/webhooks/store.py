"""Webhooks that wait to be delivered. A subject is the finished job or batch that one carries."""

import secrets

from tokenspool_shared.jobs import Delivery
from tokenspool_shared.store.database import AsyncDatabase
from tokenspool_shared.store.keys import key
from tokenspool_shared.store.script import Script

_CLAIM, _SETTLE = (Script("bulk/indexes", "bulk/webhooks", f"bulk/webhook_{name}") for name in ("claim", "settle"))


class WebhookStore:
    def __init__(self, database: AsyncDatabase) -> None:
        self._database = database

    async def claim(self, most: int, patience: float) -> tuple[list[str], float | None]:
        """Subjects that are due, and the seconds until the next is. One not settled within `patience` is due again."""
        ids, wait = await self._database.run(_CLAIM, {"most": most, "patience": patience})
        return [subject_id.decode() for subject_id in ids], float(wait) if wait else None

    async def settle(self, subject_id: str, delivery: Delivery | None, retry_in: float | None = None) -> None:
        stored = delivery.to_json() if delivery else None
        await self._database.run(_SETTLE, {"id": subject_id, "delivery": stored, "retry_in": retry_in})

    async def root_secret(self) -> bytes:
        """Made on first use, and the same for every process."""
        while not (stored := await self._database.command("GET", key("webhook-root-secret"))):
            await self._database.command("SETNX", key("webhook-root-secret"), secrets.token_urlsafe(32))
        return bytes(stored)
