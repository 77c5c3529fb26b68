"""Jobs as the API sees them. An `owner` of None stands for every owner."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from tokenspool_shared.jobs import ACTIVE, Status
from tokenspool_shared.requests import JOB_REQUEST, JobRequest
from tokenspool_shared.store.database import AsyncDatabase
from tokenspool_shared.store.jobs.records import JobRecord, LogEntry, Submission
from tokenspool_shared.store.keys import key
from tokenspool_shared.store.script import Script

_SUBMIT, _READ, _READ_LOG, _LIST, _CANCEL, _SWEEP = map(
    Script, ("submit", "read", "read_log", "list", "cancel", "sweep")
)
_LOG_PAGE = 256
_LIST_PAGE = 200

Verdict = Literal["created", "repeated", "conflict", "unknown_model", "queue_full", "owner_queue_full", "store_full"]


@dataclass(frozen=True, slots=True)
class Admission:
    """The limits that a submission must fit. A `declared` model is known even if no worker has served it."""

    max_queued: int
    max_fill: float
    max_owner_queued: int | None = None
    declared: bool = False


@dataclass(frozen=True, slots=True)
class LogPage:
    last_seq: int
    status: Status
    position: int | None
    entries: list[LogEntry]
    # Sequence numbers that named other events before Redis lost the log's tail.
    reused: range = range(0)

    @property
    def finished(self) -> bool:
        return self.status not in ACTIVE


class JobStore:
    def __init__(self, database: AsyncDatabase) -> None:
        self._database = database

    async def submit(self, submission: Submission, admission: Admission) -> tuple[Verdict, JobRecord | None]:
        arguments = submission.arguments() | {name: getattr(admission, name) for name in admission.__slots__}
        request = submission.request.to_json()
        verdict, *snapshot = await self._database.run(_SUBMIT, arguments, request, submission.envelope.to_json())
        return verdict.decode(), JobRecord.from_snapshot(snapshot[0]) if snapshot else None

    async def read(self, job_id: str, owner: str | None = None, *, reveals: bool = True) -> JobRecord | None:
        """`reveals` says that a user will see the text, after which the job can no longer start over."""
        records = await self.read_many([job_id], owner, reveals=reveals)
        return records[0] if records else None

    async def read_many(
        self, job_ids: Sequence[str], owner: str | None = None, *, reveals: bool = True
    ) -> list[JobRecord]:
        snapshots = await self._database.run(_READ, {"ids": job_ids, "owner": owner, "reveals": reveals})
        return [JobRecord.from_snapshot(snapshot) for snapshot in snapshots]

    async def read_request(self, job_id: str) -> JobRequest | None:
        stored = await self._database.command("HGET", key("job-data", job_id), "request")
        return JOB_REQUEST.validate_json(stored) if stored else None

    async def read_log(self, job_id: str, first: int) -> LogPage | None:
        reply = await self._database.run(_READ_LOG, {"id": job_id, "first": str(first), "count": _LOG_PAGE})
        if reply is None:
            return None
        last_seq, status, position, log, lost_first, lost_last = reply
        entries = [LogEntry.from_log(entry) for entry in log]
        return LogPage(int(last_seq), status.decode(), position, entries, range(int(lost_first), int(lost_last) + 1))

    async def newest(
        self, owner: str | None, statuses: Sequence[Status], model: str | None, before: float | None, count: int
    ) -> list[str]:
        """The ids of up to `count` jobs made before a time, newest first."""
        ids: list[str] = []
        bound = "+inf" if before is None else f"({before!r}"
        arguments = {"owner": owner, "statuses": statuses, "model": model, "count": _LIST_PAGE if model else count}
        while len(ids) < count:
            page, cursor = await self._database.run(_LIST, arguments | {"before": bound})
            ids += [job_id.decode() for job_id in page]
            if cursor is None:
                break
            bound = f"({cursor.decode()}"
        return ids[:count]

    async def cancel(self, job_id: str, owner: str | None = None, *, erase: bool = False) -> JobRecord | None:
        snapshot = await self._database.run(_CANCEL, {"id": job_id, "owner": owner, "erase": erase})
        return JobRecord.from_snapshot(snapshot) if snapshot else None

    async def sweep(self, lease: float) -> bool:
        """Requeue expired leases, expire deadlines and tidy the indexes. True where more may be due."""
        return bool(await self._database.run(_SWEEP, {"lease": lease}))
