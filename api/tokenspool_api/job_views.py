"""A stored job as its owner sees it."""

from tokenspool_api.dialects.results import render_result
from tokenspool_shared.jobs import Delivery, Job, JobError
from tokenspool_shared.store.jobs.records import JobRecord


def job_view(record: JobRecord) -> Job:
    error, webhook = record.error, record.envelope.webhook
    return Job(
        id=record.id,
        model=record.model,
        status=record.status,
        priority=record.priority,
        created_at=record.created_at,
        finished_at=record.finished_at,
        position=record.position,
        attempt=record.attempt,
        worker=record.worker,
        text=record.text,
        last_event_id=record.last_event_id,
        result=render_result(record) if record.output else None,
        error=JobError(code=error.code, message=error.message) if error and record.status != "cancelled" else None,
        usage=record.usage,
        timings=record.timings,
        timeline=record.timeline,
        webhook=record.delivery or (Delivery(url=webhook) if webhook else None),
        stream_url=f"/v1/jobs/{record.id}/stream?token={record.token}",
        metadata=record.envelope.metadata,
    )
