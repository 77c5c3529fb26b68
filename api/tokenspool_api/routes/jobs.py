"""Submitting, reading, listing, cancelling and deleting jobs."""

import re
from typing import Annotated, Any

from fastapi import APIRouter, Query, Request, Response

from tokenspool_api.callers import caller_of
from tokenspool_api.dialects.choice import BODY_BY_FIELD, job_body_type
from tokenspool_api.job_views import job_view
from tokenspool_api.json_bodies import json_response, read_json, validate
from tokenspool_api.openapi import documented_body
from tokenspool_api.relay import job_not_found
from tokenspool_api.services import services_of
from tokenspool_api.sse import while_connected
from tokenspool_api.synchronous import submit
from tokenspool_shared.errors import Refusal
from tokenspool_shared.frozen import Frozen
from tokenspool_shared.jobs import STATUSES, Job, Status
from tokenspool_shared.store.database import StoreUnavailable
from tokenspool_shared.store.jobs.records import JobRecord

router = APIRouter(tags=["Jobs"])

_WAIT = re.compile(r'(?:^|,)\s*wait\s*=\s*"?([0-9]{1,9}(?:\.[0-9]+)?)', re.IGNORECASE)
_EXAMPLES = {
    "chat": {"messages": [{"role": "user", "content": "Why is the sky blue?"}], "max_tokens": 100},
    "prompt": {"prompt": "Once upon a time", "max_tokens": 50, "priority": "batch", "timeout": 3600},
}


def _header(name: str, description: str) -> dict[str, Any]:
    return {"name": name, "in": "header", "description": description, "schema": {"type": "string"}}


_PREFER = _header("Prefer", "`wait=N` holds the answer until the job ends, for at most N seconds.")
_IDEMPOTENCY = _header("Idempotency-Key", "The same key with the same body gives the same job.")


class JobList(Frozen):
    data: list[Job]
    has_more: bool


class DeletedJob(Frozen):
    id: str
    object: str = "job"
    deleted: bool = True


async def _after_waiting(request: Request, record: JobRecord) -> JobRecord:
    wait = _WAIT.search(",".join(request.headers.getlist("prefer")))
    if not wait or record.finished:
        return record
    services = services_of(request)
    async with while_connected(request.receive):
        ended = await services.relay.wait(record.id, float(wait[1]))
    try:
        return ended or await services.jobs.read(record.id) or record
    except StoreUnavailable:
        # The job was accepted, and an error here would say that it was not.
        return record


def _present(job_id: str, record: JobRecord | None) -> JobRecord:
    if record is None or record.deleted:
        raise job_not_found(job_id)
    return record


@router.post(
    "/v1/jobs",
    status_code=202,
    response_model=Job,
    responses={200: {"model": Job, "description": "The job ended within the wait."}},
    openapi_extra=documented_body(*BODY_BY_FIELD.values(), examples=_EXAMPLES)
    | {"parameters": [_PREFER, _IDEMPOTENCY]},
)
async def submit_job(request: Request) -> Response:
    """Queue a chat, a completion, an embedding or a rerank. Once this answers, the job is never lost."""
    value = await read_json(request, services_of(request).settings)
    record = await _after_waiting(request, await submit(request, validate(job_body_type(value), value)))
    waited = record.finished and "prefer" in request.headers
    headers = {"Location": f"/v1/jobs/{record.id}", "X-Job-Id": record.id}
    return json_response(job_view(record), 200 if waited else 202, headers)


@router.get("/v1/jobs", response_model=JobList)
async def list_jobs(
    request: Request,
    status: Status | None = None,
    model: str | None = None,
    limit: Annotated[int, Query(ge=1, le=1000)] = 20,
    after: Annotated[str | None, Query(description="The id of the last job of the page before.")] = None,
) -> Response:
    """Newest first. The lines of batches are left out."""
    jobs, owner = services_of(request).jobs, caller_of(request).scope
    last = await jobs.read(after, owner, reveals=False) if after else None
    if after and last is None:
        raise Refusal("invalid_value", "after names no job. List again from the start.", param="after")
    before = last.created_at if last else None
    ids = await jobs.newest(owner, [status] if status else STATUSES, model or None, before, limit + 1)
    records = await jobs.read_many(ids[:limit], owner)
    views = [job_view(record) for record in records if not record.deleted]
    return json_response(JobList(data=views, has_more=len(ids) > limit))


@router.get("/v1/jobs/{job_id}", response_model=Job, openapi_extra={"parameters": [_PREFER]})
async def get_job(request: Request, job_id: str) -> Response:
    record = _present(job_id, await services_of(request).jobs.read(job_id, caller_of(request).scope))
    return json_response(job_view(_present(job_id, await _after_waiting(request, record))))


@router.post("/v1/jobs/{job_id}/cancel", response_model=Job)
async def cancel_job(request: Request, job_id: str) -> Response:
    """End the job now and keep its text so far. A finished job stays as it is."""
    record = await services_of(request).jobs.cancel(job_id, caller_of(request).scope)
    return json_response(job_view(_present(job_id, record)))


@router.delete("/v1/jobs/{job_id}")
async def delete_job(request: Request, job_id: str) -> DeletedJob:
    """Cancel the job, and erase its prompt and its output."""
    if await services_of(request).jobs.cancel(job_id, caller_of(request).scope, erase=True) is None:
        raise job_not_found(job_id)
    return DeletedJob(id=job_id)
