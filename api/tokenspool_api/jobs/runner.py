"""Runs the job of a route that answers in the same request, and cancels it if the client leaves."""

import asyncio
import time
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import aclosing, contextmanager, suppress
from dataclasses import dataclass
from typing import Any, TypeVar

import orjson
from starlette.requests import Request
from starlette.responses import Response

from tokenspool_api.http.bodies import json_response, read_json, validate
from tokenspool_api.http.gate import add_header, caller_of
from tokenspool_api.http.sse import EventStream, while_connected
from tokenspool_api.jobs.dialect import Dialects, JobBody, Translator
from tokenspool_api.jobs.housekeeping import Housekeeping
from tokenspool_api.jobs.intake import Intake
from tokenspool_api.jobs.relay import Relay
from tokenspool_api.jobs.tokenizers import Tokenizers
from tokenspool_shared.errors import Problem, ProblemError, Refusal, StoreUnavailable
from tokenspool_shared.requests import GenerateRequest
from tokenspool_shared.settings.api import ApiSettings
from tokenspool_shared.store.jobs.records import JobRecord
from tokenspool_shared.store.jobs.store import JobStore
from tokenspool_shared.tokenizing import Tokenize, Tokenized

B = TypeVar("B", bound=JobBody)

_DELETED = Problem(code="cancelled", message="The job was deleted.", status=409)


def _completed(record: JobRecord) -> JobRecord:
    """The record of a job that completed. Any other's failure is raised."""
    if record.output is None:
        raise Refusal.of(record.error or _DELETED)
    return record


@dataclass(frozen=True)
class JobRunner:
    """All that a dialect's routes need."""

    settings: ApiSettings
    dialects: Dialects
    jobs: JobStore
    intake: Intake
    relay: Relay
    housekeeping: Housekeeping
    tokenizers: Tokenizers

    async def read_body(self, request: Request, kind: type[B], **fixed: Any) -> B:
        """`fixed` are fields that the route decides."""
        return validate(kind, await read_json(request, self.settings) | fixed)

    async def submit(self, request: Request, body: JobBody, ttl: float | None = None) -> JobRecord:
        record = await self.intake.submit(body, caller_of(request), request.headers.get("idempotency-key"), ttl)
        request.scope["tokenspool.job_id"] = record.id
        if record.envelope.unenforced:
            add_header(request, "X-Unenforced-Keywords", ", ".join(record.envelope.unenforced))
        return record

    async def tokenize(
        self, request: Request, body: JobBody, *, add_special_tokens: bool = True, with_pieces: bool = False
    ) -> Tokenized:
        """The prompt that this body's job would give the model, however long it is. No job is made."""
        body = await body.resolved(self.jobs, caller_of(request).scope)
        translated = await body.to_request(self.settings)
        assert isinstance(translated, GenerateRequest)
        question = Tokenize(request=translated, add_special_tokens=add_special_tokens, with_pieces=with_pieces)
        return await self.tokenizers.ask(body.model, question)

    async def answer(
        self, request: Request, body: JobBody, render: Callable[[JobRecord], Any] | None = None
    ) -> Response:
        ttl = self._unstored_ttl(body)
        job_id = (await self.submit(request, body, ttl)).id
        with self._kept_until_delivered(job_id, ttl), self._cancelled_if_abandoned(job_id, body.background):
            async with while_connected(request.receive):
                record = await self.relay.wait(job_id)
        assert record is not None
        return json_response((render or self.dialects.result)(_completed(record)), headers={"X-Job-Id": job_id})

    async def answer_streamed(
        self, request: Request, body: JobBody, translator: Callable[[JobRecord], Translator]
    ) -> Response:
        ttl = self._unstored_ttl(body)
        record = await self.submit(request, body, ttl)
        chunks = self._chunks(record.id, translator(record), background=body.background)

        async def kept_chunks() -> AsyncGenerator[bytes]:
            with self._kept_until_delivered(record.id, ttl):
                async with aclosing(chunks):
                    async for chunk in chunks:
                        yield chunk

        return EventStream(kept_chunks() if ttl else chunks, {"X-Job-Id": record.id})

    def replay(self, job_id: str, translator: Translator) -> Response:
        """The stream of a job that was accepted earlier. It opens at once, and leaving it cancels nothing."""
        chunks = self._chunks(job_id, translator, background=True, opened=True)
        return EventStream(chunks, {"X-Job-Id": job_id})

    async def _chunks(
        self, job_id: str, translator: Translator, *, background: bool, opened: bool = False
    ) -> AsyncGenerator[bytes]:
        """Unless `opened`, waits for the job's start or a first silence, so that a bad request gets its status."""
        if opened:
            yield translator.opening()
        events = self.relay.follow(job_id, first_silence=self.settings.header_wait)
        sent_at = time.monotonic()
        try:
            with self._cancelled_if_abandoned(job_id, background):
                async with aclosing(events):
                    async for entries in events:
                        if not opened and entries and entries[0].type != "started":
                            continue
                        chunk = b"" if opened else translator.opening()
                        chunk += b"".join(translator.token(orjson.loads(e.data)) for e in entries if e.type == "token")
                        now = time.monotonic()
                        # Events may come and give the client nothing, as while a call is held back.
                        if not chunk and (not entries or now - sent_at >= self.settings.keep_alive):
                            chunk = translator.keep_alive()
                        if chunk or not opened:
                            opened, sent_at = True, now
                            yield chunk
                record = await self.relay.final(job_id)
            yield translator.closing(_completed(record))
        except ProblemError as error:
            if not opened:
                raise
            yield translator.failure(error.problem)

    def _unstored_ttl(self, body: JobBody) -> float | None:
        """The short life of a job whose only reader is this request. The job holds it, so no process must survive."""
        ttl = self.settings.unstored_ttl
        if ttl and body.is_unstored() and not (body.background or body.webhook):
            return min(ttl, self.settings.job_ttl)
        return None

    @contextmanager
    def _kept_until_delivered(self, job_id: str, ttl: float | None) -> Iterator[None]:
        """A short time to live counts from the end of this block, since a slow reader may be far behind its job."""
        if ttl is None:
            yield
            return

        async def renew() -> None:
            while True:
                await asyncio.sleep(ttl / 3)
                with suppress(StoreUnavailable):
                    await self.jobs.renew_ttl(job_id)

        renewals = asyncio.create_task(renew())
        try:
            yield
        finally:
            renewals.cancel()
            self.housekeeping.start_task("renew", lambda: self.jobs.renew_ttl(job_id))

    @contextmanager
    def _cancelled_if_abandoned(self, job_id: str, background: bool) -> Iterator[None]:
        try:
            yield
        except BaseException:
            if not background:
                self.housekeeping.start_task("cancel", lambda: self.jobs.cancel(job_id))
            raise
