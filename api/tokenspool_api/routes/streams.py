"""A job's own stream of events."""

import secrets
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Annotated

from fastapi import APIRouter, Header, Query, Request, Response

from tokenspool_api.callers import caller_of
from tokenspool_api.errors import error_json
from tokenspool_api.job_views import job_view
from tokenspool_api.relay import Relay, job_not_found
from tokenspool_api.services import services_of
from tokenspool_api.sse import COMMENT, EventStream, frame
from tokenspool_shared.errors import Refusal
from tokenspool_shared.store.database import StoreUnavailable

router = APIRouter(tags=["Jobs"])

_RECONNECT = b"retry: 500\n\n"


def come_back_later() -> Response:
    """While Redis is away. Any error status would stop a browser's EventSource for good."""
    return Response(_RECONNECT, media_type="text/event-stream", headers={"Cache-Control": "no-cache"})


@router.get(
    "/v1/jobs/{job_id}/stream",
    response_class=Response,
    responses={
        200: {"description": "`queued`, `started`, `token` and `done` events.", "content": {"text/event-stream": {}}},
        204: {"description": "The reader already has `done`."},
    },
)
async def stream_job(
    request: Request,
    job_id: str,
    after: Annotated[int, Query(ge=0, lt=2**53, description="Start after this event.")] = 0,
    token: Annotated[str | None, Query(description="From `stream_url`; opens this stream without a key.")] = None,
    last_event_id: Annotated[int | None, Header(ge=0, lt=2**53)] = None,
) -> Response:
    """From any API process, any number of times. Leaving does not cancel the job."""
    services = services_of(request)
    try:
        record = await services.jobs.read(job_id, None if token else caller_of(request).scope, reveals=False)
    except StoreUnavailable:
        return come_back_later()
    if record is None or (token and not secrets.compare_digest(token.encode(), record.token.encode())):
        raise job_not_found(job_id)
    # A browser reconnects to the same URL, so its header is newer than the query.
    after = after if last_event_id is None else last_event_id
    if record.finished and after >= record.last_event_id:
        return Response(status_code=204)
    if record.deleted and not after:
        raise job_not_found(job_id)
    return EventStream(_chunks(services.relay, job_id, after))


async def _chunks(relay: Relay, job_id: str, after: int) -> AsyncGenerator[bytes]:
    yield b""
    try:
        async with aclosing(relay.follow(job_id, after, resumable=True)) as events:
            async for entries in events:
                done = entries.pop() if entries and entries[-1].type == "done" else None
                if entries or not done:
                    yield b"".join([frame(entry.data, entry.type, entry.seq) for entry in entries]) or COMMENT
                if done:
                    job = job_view(await relay.final(job_id))
                    yield frame(job.model_dump_json().encode(), "done", done.seq)
                    return
        yield _RECONNECT
    except Refusal as refusal:
        yield _RECONNECT if refusal.retry_after else frame(error_json(refusal.problem), "error")
