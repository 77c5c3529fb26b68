"""Delivering the webhooks that are due, at least once each."""

import asyncio
import logging
import random
import time
from contextlib import suppress
from dataclasses import dataclass

from tokenspool_api.batches.views import Batch, batch_view
from tokenspool_api.job_views import job_view
from tokenspool_api.services import Services
from tokenspool_api.webhooks.sender import Failure, Sender
from tokenspool_api.webhooks.signing import owner_key, signed_headers
from tokenspool_api.webhooks.target import OUTBOX
from tokenspool_shared.jobs import Delivery, Job
from tokenspool_shared.store.batches.store import ID_PREFIX, BatchStore
from tokenspool_shared.store.database import StoreUnavailable
from tokenspool_shared.store.webhooks.store import WebhookStore

logger = logging.getLogger(__name__)

_AT_ONCE = 128
_CLAIMS_AT_ONCE = 16
_POLL_S = 1.0


@dataclass(frozen=True, slots=True)
class _Parcel:
    owner: str
    delivery: Delivery
    body: bytes


def _pack(owner: str, view: Job | Batch) -> _Parcel | None:
    """The body leaves out the delivery's own state, so that every attempt sends the same bytes."""
    return _Parcel(owner, view.webhook, view.model_dump_json(exclude={"webhook"}).encode()) if view.webhook else None


class Courier:
    def __init__(self, services: Services, sender: Sender) -> None:
        self._services = services
        self._settings = services.settings
        self._store = WebhookStore(services.database)
        self._sender = sender
        self._news = asyncio.Event()
        self._attempts: set[asyncio.Task[None]] = set()

    async def listen(self) -> None:
        """Runs until it is cancelled. Attempts that are cut off then fall due again by themselves."""
        try:
            with self._services.subscriber.outboxes() as listener:
                while True:
                    if OUTBOX.encode() in await listener.receive() or listener.stale:
                        listener.stale = False
                        self._news.set()
        finally:
            for attempt in self._attempts:
                attempt.cancel()

    async def round(self) -> bool:
        """Start the attempts that are due, and wait until more may be."""
        self._news.clear()
        wait = None
        if room := min(_CLAIMS_AT_ONCE, _AT_ONCE - len(self._attempts)):
            due, wait = await self._store.claim(room, self._settings.webhook_timeout + self._settings.lease)
            for subject_id in due:
                attempt = asyncio.create_task(self._attempt(subject_id), name=f"webhook {subject_id}")
                self._attempts.add(attempt)
                attempt.add_done_callback(self._on_done)
        with suppress(TimeoutError):
            async with asyncio.timeout(_POLL_S if wait is None else min(wait, _POLL_S)):
                await self._news.wait()
        return True

    def _on_done(self, attempt: asyncio.Task[None]) -> None:
        self._attempts.discard(attempt)
        self._news.set()
        error = None if attempt.cancelled() else attempt.exception()
        if error and not isinstance(error, StoreUnavailable):
            logger.error("An attempt at a webhook broke", exc_info=error)

    async def _attempt(self, subject_id: str) -> None:
        parcel = await self._parcel(subject_id)
        if parcel is None:
            return await self._store.settle(subject_id, None)
        key = await owner_key(parcel.owner, self._settings, self._store)
        headers = signed_headers(key, f"msg_{subject_id}", int(time.time()), parcel.body)
        failure = await self._sender.send(parcel.delivery.url, headers, parcel.body)
        return await self._settle(subject_id, parcel.delivery, failure)

    async def _parcel(self, subject_id: str) -> _Parcel | None:
        if subject_id.startswith(ID_PREFIX):
            batch = await BatchStore(self._services.database).read(subject_id, None)
            return _pack(batch.owner, batch_view(batch)) if batch else None
        job = await self._services.jobs.read(subject_id)
        return _pack(job.owner, job_view(job)) if job else None

    async def _settle(self, subject_id: str, before: Delivery, failure: Failure | None) -> None:
        backoff, attempts, retry_in = self._settings.webhook_backoff, before.attempts + 1, None
        if failure is None:
            after = Delivery(url=before.url, status="delivered", attempts=attempts)
        elif failure.final or attempts > len(backoff):
            after = Delivery(url=before.url, status="failed", attempts=attempts, last_error=failure.reason)
            logger.warning("Gave up the webhook of %s. %s", subject_id, failure.reason)
        else:
            # Jitter, so that a receiver that comes back is not met by all its webhooks at once.
            retry_in = backoff[before.attempts] * random.uniform(1, 1.2)
            after = Delivery(
                url=before.url, attempts=attempts, last_error=failure.reason, next_attempt_at=time.time() + retry_in
            )
        await self._store.settle(subject_id, after, retry_in)
