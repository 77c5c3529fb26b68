"""Batches as routes and drivers see them. An `owner` of None stands for every owner."""

import secrets
from collections.abc import AsyncIterator, Mapping, Sequence
from typing import Any, Literal

import orjson

from tokenspool_shared.store.batches.files import CHUNK_BYTES, new_file_id
from tokenspool_shared.store.batches.indexes import read_record, record_fields, timed_id, walk_index
from tokenspool_shared.store.batches.records import (
    BatchError,
    BatchRecord,
    EndedJob,
    LineKey,
    NewBatch,
    Progress,
    Step,
)
from tokenspool_shared.store.database import AsyncDatabase
from tokenspool_shared.store.jobs.records import JobRecord
from tokenspool_shared.store.keys import key
from tokenspool_shared.store.script import Script

_CREATE, _CANCEL, _CLAIM, _VERDICT, _STEP = (
    Script("bulk/indexes", "bulk/files", "bulk/batches", f"bulk/batch_{name}")
    for name in ("create", "cancel", "claim", "verdict", "step")
)
ID_PREFIX = "batch_"
# Published like the name of an outbox when a batch needs a driver.
UNCLAIMED = "batches"

BatchVerdict = Literal["created", "repeated", "conflict", "no_file", "wrong_purpose", "too_many", "store_full"]


def outbox_of(batch_id: str) -> str:
    return f"batch:{batch_id}"


def _record(reply: Any) -> BatchRecord:
    return BatchRecord.model_validate(record_fields(*reply))


def _as_driver(batch: BatchRecord) -> dict[str, Any]:
    """Any of a driver's calls may end the batch, and so needs ids for its files."""
    return {"id": batch.id, "claim": batch.claim, "file_ids": {"output": new_file_id(), "error": new_file_id()}}


class BatchStore:
    def __init__(self, database: AsyncDatabase) -> None:
        self._database = database

    async def create(
        self, order: NewBatch, defaults: Mapping[str, Any], scope: str | None, max_active: int, max_fill: float
    ) -> tuple[BatchVerdict, BatchRecord | None]:
        """`scope` is whose files may be used. A retry has its parent's defaults."""
        arguments = {"id": timed_id(ID_PREFIX), "batch": order.model_dump(exclude_none=True), "scope": scope}
        limits = {"max_active": max_active, "max_fill": max_fill}
        verdict, *reply = await self._database.run(_CREATE, arguments | limits, orjson.dumps(defaults))
        return verdict.decode(), _record(reply[0]) if reply else None

    async def read(self, batch_id: str, owner: str | None) -> BatchRecord | None:
        fields = await read_record(self._database, "batch", batch_id, owner)
        return BatchRecord.model_validate(fields) if fields else None

    async def walk(self, owner: str | None, after: str | None) -> AsyncIterator[BatchRecord]:
        async for fields in walk_index(self._database, "batch", owner, after):
            yield BatchRecord.model_validate(fields)

    async def cancel(self, batch_id: str, owner: str | None, *, disown: bool = False) -> BatchRecord | None:
        """`disown` frees the batch's idempotency key."""
        reply = await self._database.run(_CANCEL, {"id": batch_id, "owner": owner, "disown": disown})
        return _record(reply) if reply else None

    async def window(self, batch_id: str) -> dict[str, LineKey]:
        """The lines that are jobs just now, by job id."""
        stored = await self._database.command("HGETALL", key("batch-window", batch_id))
        return {job_id.decode(): LineKey.parse(line) for job_id, line in stored.items()}

    async def defaults(self, batch_id: str) -> dict[str, Any]:
        return dict(orjson.loads(await self._database.command("GET", key("batch-defaults", batch_id)) or b"{}"))

    async def succeeded(self, batch_id: str) -> bytes:
        """A bit for each line's index, highest bit first, set where it succeeded here or in a batch retried here."""
        return bytes(await self._database.command("GET", key("batch-succeeded", batch_id)) or b"")

    async def claim(self, held: Sequence[BatchRecord], lease: float, most: int) -> tuple[list[str], list[BatchRecord]]:
        """Renew leases and take batches that nobody drives. Gives the ids of those lost, and those gained."""
        arguments = {"held": {batch.id: batch.claim for batch in held}, "lease": lease, "most": most}
        lost, gained = await self._database.run(_CLAIM, arguments | {"claim": secrets.token_hex(8)})
        return [batch_id.decode() for batch_id in lost], [_record(reply) for reply in gained]

    async def release(self, held: Sequence[BatchRecord]) -> None:
        await self.claim(held, lease=0, most=0)

    async def start(
        self, batch: BatchRecord, total: int, models: Sequence[str], implied_model: str | None
    ) -> BatchRecord | None:
        """None where the claim is over."""
        plan = {"total": total, "models": orjson.dumps(models).decode(), "implied_model": implied_model}
        reply = await self._database.run(_VERDICT, _as_driver(batch) | plan)
        return _record(reply) if reply else None

    async def fail(self, batch: BatchRecord, errors: Sequence[BatchError]) -> None:
        stored = orjson.dumps([error.model_dump() for error in errors]).decode()
        await self._database.run(_VERDICT, _as_driver(batch) | {"errors": stored})

    async def step(self, batch: BatchRecord, step: Step, declared: Sequence[str], max_fill: float) -> Progress | None:
        """None where the batch has ended or the claim is over."""
        arguments = _as_driver(batch) | {
            "step": step.number,
            "cursor": step.cursor,
            "jobs": [job.arguments() | {"line": str(line)} for line, job in step.jobs],
            "collected": step.collected,
            "succeeded": step.succeeded,
            "counts": dict(step.counts),
            "declared": dict.fromkeys(declared, True),
            "max_fill": max_fill,
            "chunk_bytes": CHUNK_BYTES,
        }
        values = [value for _, job in step.jobs for value in (job.request.to_json(), job.envelope.to_json())]
        reply = await self._database.run(_STEP, arguments, bytes(step.output), bytes(step.errors), *values)
        if reply is None:
            return None
        ending, room, ended = reply
        jobs = [
            EndedJob(job_id.decode(), LineKey.parse(line), JobRecord.from_snapshot(snapshot) if snapshot else None)
            for job_id, line, snapshot in ended
        ]
        return Progress(ending.decode() if ending else None, room, jobs)
