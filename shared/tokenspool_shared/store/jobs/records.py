"""What goes into the store for a job, and what comes out."""

import secrets
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import orjson

from tokenspool_shared.errors import Problem
from tokenspool_shared.frozen import Frozen
from tokenspool_shared.jobs import ACTIVE, Delivery, Milestone, Status, Timings, Usage
from tokenspool_shared.outputs import OUTPUT, Output
from tokenspool_shared.requests import JobRequest, Priority


class Envelope(Frozen):
    """What the API keeps with a job and no worker reads: `dialect` and `options` say how to spell its result."""

    dialect: str
    options: dict[str, Any] = {}
    metadata: dict[str, str] = {}
    webhook: str | None = None


def new_job_id() -> str:
    return f"job_{secrets.token_hex(16)}"


@dataclass(frozen=True, slots=True)
class Submission:
    model: str
    owner: str
    request: JobRequest
    envelope: Envelope
    ttl: float
    priority: Priority = "normal"
    timeout: float | None = None
    # A digest of the owner and the Idempotency-Key, and one of the body.
    idempotency: str | None = None
    digest: str | None = None
    # Digests of the prompt's beginnings, longest first, for cache-aware routing.
    prefixes: tuple[str, ...] = ()
    # A batch's line is left out of listings and keeps no log once it ends.
    batch: str | None = None
    # When the job ends, its id is added to the outbox of this name.
    outbox: str | None = None
    id: str = field(default_factory=new_job_id)
    token: str = field(default_factory=lambda: secrets.token_urlsafe(18))

    def arguments(self) -> dict[str, Any]:
        names = ("id", "model", "owner", "priority", "ttl", "timeout", "token", "idempotency", "digest", "batch")
        arguments = {name: getattr(self, name) for name in (*names, "outbox")}
        arguments["prefixes"] = " ".join(self.prefixes) or None
        return {name: value for name, value in arguments.items() if value is not None}


class LogEntry(NamedTuple):
    """One event as stored. `data` is JSON, which a relay passes on unparsed."""

    seq: int
    attempt: int
    type: str
    data: bytes

    @classmethod
    def from_log(cls, entry: Any) -> "LogEntry":
        entry_id, fields = entry
        return cls(int(entry_id[:-2]), int(fields[1]), fields[3].decode(), fields[5])

    @classmethod
    def from_message(cls, message: bytes) -> "LogEntry":
        seq, attempt, kind, data = message.split(b" ", 3)
        return cls(int(seq), int(attempt), kind.decode(), data)


@dataclass(frozen=True, slots=True)
class JobRecord:
    """A job at one instant. A deleted job has only its state left, for a minute."""

    id: str
    model: str
    owner: str
    status: Status
    priority: Priority
    token: str
    created_at: float
    finished_at: float | None
    deleted: bool
    position: int | None
    attempt: int
    worker: str | None
    last_event_id: int
    text: str
    usage: Usage
    timings: Timings
    envelope: Envelope
    output: Output | None
    error: Problem | None
    timeline: list[Milestone]
    delivery: Delivery | None

    @property
    def finished(self) -> bool:
        return self.status not in ACTIVE

    @classmethod
    def from_snapshot(cls, snapshot: Any) -> "JobRecord":
        state_json, position, text, envelope, output, error, timeline, delivery = snapshot
        state = orjson.loads(state_json)
        created = float(state["created"])
        prompt, completion = int(state.get("prompt_tokens", 0)), int(state.get("completion_tokens", 0))
        return cls(
            id=state["id"],
            model=state["model"],
            owner=state["owner"],
            status=state["status"],
            priority=state["priority"],
            token=state["token"],
            created_at=created,
            finished_at=float(state["finished"]) if "finished" in state else None,
            deleted="deleted" in state,
            position=position,
            attempt=int(state["attempt"]),
            worker=state.get("worker"),
            last_event_id=int(state["seq"]),
            text=text.decode() if text else "",
            usage=Usage(prompt_tokens=prompt, completion_tokens=completion, total_tokens=prompt + completion),
            timings=_timings(state),
            envelope=Envelope.model_validate_json(envelope or '{"dialect": ""}'),
            output=OUTPUT.validate_json(output) if output else None,
            error=Problem.model_validate_json(error) if error else None,
            timeline=[
                Milestone(at=created, event="queued"),
                *map(Milestone.model_validate_json, (timeline or b"").splitlines()),
            ],
            delivery=Delivery.model_validate_json(delivery) if delivery else None,
        )


def _timings(state: dict[str, str]) -> Timings:
    def between(start: str, end: str) -> float | None:
        return round(float(state[end]) - float(state[start]), 6) if start in state and end in state else None

    decoding = between("first_token", "last_token")
    later_tokens = int(state.get("completion_tokens", 0)) - int(state.get("first_tokens", 0))
    return Timings(
        queued_s=between("created", "started"),
        prompt_s=between("started", "first_token"),
        first_token_s=between("created", "first_token"),
        tokens_per_s=round(later_tokens / decoding, 1) if decoding else None,
        cached_tokens=int(state.get("cached_tokens", 0)),
        drafted_tokens=int(state.get("drafted_tokens", 0)),
        accepted_tokens=int(state.get("accepted_tokens", 0)),
    )
