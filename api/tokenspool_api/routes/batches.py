"""OpenAI's batches, with their results so far and retries of their failed lines."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Annotated

from fastapi import APIRouter, FastAPI, Query, Request, Response

from tokenspool_api.batches.downloads import DOWNLOAD, download
from tokenspool_api.batches.drivers import Drivers
from tokenspool_api.batches.orders import BatchBody, Orders, RetryBody
from tokenspool_api.batches.views import Batch, Page, batch_view
from tokenspool_api.callers import caller_of
from tokenspool_api.json_bodies import parse_json, read_bytes, read_json, validate
from tokenspool_api.openapi import documented_body
from tokenspool_api.services import Services, services_of
from tokenspool_shared.errors import Refusal
from tokenspool_shared.frozen import Frozen
from tokenspool_shared.store.batches.files import FileStore
from tokenspool_shared.store.batches.records import BatchRecord
from tokenspool_shared.store.batches.store import BatchStore


@asynccontextmanager
async def _lifespan(app: FastAPI) -> AsyncIterator[None]:
    services: Services = app.state.services
    drivers = Drivers(services)
    services.housekeeping.repeat("batch leases", services.settings.lease / 4, drivers.beat)
    services.housekeeping.keep("batch news", drivers.listen)
    services.housekeeping.keep("batch hand-over", drivers.hand_over_at_exit)
    yield


router = APIRouter(tags=["Batches"], lifespan=_lifespan)

_IDEMPOTENCY = {
    "name": "Idempotency-Key",
    "in": "header",
    "description": "The same key with the same body gives the same batch.",
    "schema": {"type": "string"},
}
_EXAMPLE = {"input_file_id": "file-…", "endpoint": "/v1/chat/completions", "defaults": {"max_tokens": 200}}


class LineJob(Frozen):
    id: str
    custom_id: str


class LineJobs(Frozen):
    data: list[LineJob]


def _batches(request: Request) -> BatchStore:
    return BatchStore(services_of(request).database)


def _orders(request: Request) -> Orders:
    return Orders(services_of(request).database, services_of(request).settings)


def _present(batch_id: str, record: BatchRecord | None) -> BatchRecord:
    if record is None:
        raise Refusal("batch_not_found", f"There is no batch {batch_id[:80]!r}. It may have expired.", status=404)
    return record


async def _read(request: Request, batch_id: str) -> BatchRecord:
    return _present(batch_id, await _batches(request).read(batch_id, caller_of(request).scope))


@router.post(
    "/v1/batches",
    openapi_extra=documented_body(BatchBody, examples={"chat": _EXAMPLE}) | {"parameters": [_IDEMPOTENCY]},
)
async def create_batch(request: Request) -> Batch:
    """Run every line of a file at `batch` priority. A file with a bad line fails whole, before any line runs."""
    body = validate(BatchBody, await read_json(request, services_of(request).settings))
    return batch_view(await _orders(request).create(body, caller_of(request), request.headers.get("idempotency-key")))


@router.get("/v1/batches")
async def list_batches(
    request: Request,
    limit: Annotated[int, Query(ge=1, le=100)] = 20,
    after: Annotated[str | None, Query(description="The id of the last batch of the page before.")] = None,
) -> Page[Batch]:
    """Newest first."""
    records = _batches(request).walk(caller_of(request).scope, after or None)
    return await Page[Batch].of((batch_view(record) async for record in records), limit)


@router.get("/v1/batches/{batch_id}")
async def get_batch(request: Request, batch_id: str) -> Batch:
    return batch_view(await _read(request, batch_id))


@router.post("/v1/batches/{batch_id}/cancel")
async def cancel_batch(request: Request, batch_id: str) -> Batch:
    """Stop the batch and keep its answers so far. A finished batch stays as it is."""
    return batch_view(_present(batch_id, await _batches(request).cancel(batch_id, caller_of(request).scope)))


@router.get("/v1/batches/{batch_id}/results", response_class=Response, responses=DOWNLOAD)
async def download_results(request: Request, batch_id: str) -> Response:
    """The lines answered so far: those of the output file, and then those of the error file."""
    record, files = await _read(request, batch_id), FileStore(services_of(request).database)
    for file_id in (record.output_file_id, record.error_file_id):
        if file_id and not await files.read(file_id, None):
            message = f"The results are no longer whole: the file {file_id} was deleted or has expired."
            raise Refusal("file_not_found", message, status=404)
    return await download(files, record.results, record.output_bytes + record.error_bytes, f"{record.id}.jsonl")


@router.get("/v1/batches/{batch_id}/jobs")
async def list_line_jobs(request: Request, batch_id: str) -> LineJobs:
    """The lines that are queued or running just now. Each can be read, streamed or cancelled like any job."""
    window = await _batches(request).window((await _read(request, batch_id)).id)
    in_order = sorted(window.items(), key=lambda entry: entry[1].index)
    return LineJobs(data=[LineJob(id=job_id, custom_id=line.custom_id) for job_id, line in in_order])


_RETRY_BODY = documented_body(RetryBody, examples={"longer": {"completion_window": "3d"}})["requestBody"]


@router.post(
    "/v1/batches/{batch_id}/retry",
    openapi_extra={"requestBody": _RETRY_BODY | {"required": False}, "parameters": [_IDEMPOTENCY]},
)
async def retry_batch(request: Request, batch_id: str) -> Batch:
    """Make a new batch of the lines that did not succeed in a finished one."""
    settings = services_of(request).settings
    raw = await read_bytes(request, settings.max_body_bytes)
    body = validate(RetryBody, parse_json(raw.strip() or b"{}", settings.max_json_depth))
    parent, key = await _read(request, batch_id), request.headers.get("idempotency-key")
    return batch_view(await _orders(request).retry(parent, body, caller_of(request), key))
