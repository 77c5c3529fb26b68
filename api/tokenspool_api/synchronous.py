"""Routes that answer in the same request. Each runs one job, and cancels it if the client leaves."""

from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import aclosing, contextmanager
from typing import Any, Protocol

import orjson
from starlette.requests import Request
from starlette.responses import Response

from tokenspool_api.callers import caller_of
from tokenspool_api.dialects.body import JobBody
from tokenspool_api.dialects.results import render_result
from tokenspool_api.json_bodies import json_response
from tokenspool_api.services import Services, services_of
from tokenspool_api.sse import COMMENT, EventStream, while_connected
from tokenspool_shared.errors import Problem, Refusal
from tokenspool_shared.store.records import JobRecord

_DELETED = Problem(code="cancelled", message="The job was deleted.", status=409)


class Translator(Protocol):
    """Spells one job's stream in one protocol. Each method gives whole SSE frames, or nothing."""

    def opening(self) -> bytes: ...

    def token(self, event: dict[str, Any]) -> bytes:
        """`event` has the fields of `TokenEvent` that are not None."""

    def closing(self, record: JobRecord) -> bytes:
        """The job completed."""

    def failure(self, problem: Problem) -> bytes: ...


async def submit(request: Request, body: JobBody) -> JobRecord:
    key = request.headers.get("idempotency-key")
    record = await services_of(request).intake.submit(body, caller_of(request), key)
    request.scope["tokenspool.job_id"] = record.id
    return record


def completed(record: JobRecord) -> JobRecord:
    """The record, or its failure raised."""
    if record.output is None:
        raise Refusal.of(record.error or _DELETED)
    return record


@contextmanager
def _cancelled_if_abandoned(services: Services, job_id: str, body: JobBody) -> Iterator[None]:
    try:
        yield
    except BaseException:
        if not body.background:
            services.housekeeping.errand("cancel", lambda: services.jobs.cancel(job_id))
        raise


async def answer(request: Request, body: JobBody) -> Response:
    services = services_of(request)
    job_id = (await submit(request, body)).id
    with _cancelled_if_abandoned(services, job_id, body):
        async with while_connected(request.receive):
            record = await services.relay.wait(job_id)
    assert record is not None
    return json_response(render_result(completed(record)), headers={"X-Job-Id": job_id})


async def answer_streamed(request: Request, body: JobBody, translator: Callable[[JobRecord], Translator]) -> Response:
    record = await submit(request, body)
    return EventStream(_chunks(services_of(request), record.id, body, translator(record)), {"X-Job-Id": record.id})


async def _chunks(services: Services, job_id: str, body: JobBody, translator: Translator) -> AsyncGenerator[bytes]:
    """Yields nothing until the job has started or a silence has passed, so that a bad request gets its status."""
    opened = False
    events = services.relay.follow(job_id, first_silence=services.settings.header_wait)
    try:
        with _cancelled_if_abandoned(services, job_id, body):
            async with aclosing(events):
                async for entries in events:
                    if not opened:
                        if entries and entries[0].type != "started":
                            continue
                        opened = True
                        yield translator.opening()
                    chunk = b"".join([translator.token(orjson.loads(e.data)) for e in entries if e.type == "token"])
                    if chunk or not entries:
                        yield chunk or COMMENT
            record = await services.relay.final(job_id)
        yield translator.closing(completed(record))
    except Refusal as refusal:
        if not opened:
            raise
        yield translator.failure(refusal.problem)
