"""Routes that answer in the same request. Each runs one job, and cancels it if the client leaves."""

from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import aclosing, contextmanager
from typing import Any, Protocol, TypeVar

import orjson
from starlette.requests import Request
from starlette.responses import Response

from tokenspool_api.callers import caller_of
from tokenspool_api.dialects.body import JobBody
from tokenspool_api.dialects.results import render_result
from tokenspool_api.json_bodies import json_response, read_json, validate
from tokenspool_api.services import Services, services_of
from tokenspool_api.sse import COMMENT, EventStream, while_connected
from tokenspool_shared.errors import Problem, Refusal
from tokenspool_shared.store.jobs.records import JobRecord

B = TypeVar("B", bound=JobBody)

_DELETED = Problem(code="cancelled", message="The job was deleted.", status=409)


class Translator(Protocol):
    """Spells one job's stream in one protocol. Each method gives whole SSE frames, or nothing."""

    def opening(self) -> bytes: ...

    def token(self, event: dict[str, Any]) -> bytes:
        """`event` has the fields of `TokenEvent` that are not None."""

    def closing(self, record: JobRecord) -> bytes:
        """The job completed."""

    def failure(self, problem: Problem) -> bytes: ...


async def read_body(request: Request, kind: type[B], **fixed: Any) -> B:
    """`fixed` are fields that the route decides."""
    return validate(kind, await read_json(request, services_of(request).settings) | fixed)


async def submit(request: Request, body: JobBody) -> JobRecord:
    services, caller = services_of(request), caller_of(request)
    body = await body.resolved(services.jobs, caller.scope)
    record = await services.intake.submit(body, caller, request.headers.get("idempotency-key"))
    request.scope["tokenspool.job_id"] = record.id
    return record


def completed(record: JobRecord) -> JobRecord:
    """The record, or its failure raised."""
    if record.output is None:
        raise Refusal.of(record.error or _DELETED)
    return record


@contextmanager
def _cancelled_if_abandoned(services: Services, job_id: str, background: bool) -> Iterator[None]:
    try:
        yield
    except BaseException:
        if not background:
            services.housekeeping.errand("cancel", lambda: services.jobs.cancel(job_id))
        raise


async def answer(request: Request, body: JobBody, render: Callable[[JobRecord], Any] = render_result) -> Response:
    services = services_of(request)
    job_id = (await submit(request, body)).id
    with _cancelled_if_abandoned(services, job_id, body.background):
        async with while_connected(request.receive):
            record = await services.relay.wait(job_id)
    assert record is not None
    return json_response(render(completed(record)), headers={"X-Job-Id": job_id})


async def answer_streamed(request: Request, body: JobBody, translator: Callable[[JobRecord], Translator]) -> Response:
    record = await submit(request, body)
    chunks = _chunks(services_of(request), record.id, translator(record), background=body.background)
    return EventStream(chunks, {"X-Job-Id": record.id})


def replay(request: Request, job_id: str, translator: Translator) -> Response:
    """The stream of a job that was accepted earlier. It opens at once, and leaving it cancels nothing."""
    chunks = _chunks(services_of(request), job_id, translator, background=True, opened=True)
    return EventStream(chunks, {"X-Job-Id": job_id})


async def _chunks(
    services: Services, job_id: str, translator: Translator, *, background: bool, opened: bool = False
) -> AsyncGenerator[bytes]:
    """Unless `opened`, waits until the job has started or a silence has passed, so a bad request gets its status."""
    if opened:
        yield translator.opening()
    events = services.relay.follow(job_id, first_silence=services.settings.header_wait)
    try:
        with _cancelled_if_abandoned(services, job_id, background):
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
