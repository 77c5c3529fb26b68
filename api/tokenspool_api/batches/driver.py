"""Taking one batch from where the store says it is to its end."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import suppress

from tokenspool_api.batches.answers import error_line, output_line, unfinished_line
from tokenspool_api.batches.lines import LineTranslator
from tokenspool_api.batches.pacer import Pacer
from tokenspool_api.batches.source import SourceLine, lines_to_run
from tokenspool_api.batches.validation import Validation
from tokenspool_api.services import Services
from tokenspool_shared.errors import Problem, Refusal
from tokenspool_shared.store.batches.files import FileStore
from tokenspool_shared.store.batches.records import BatchError, BatchRecord, EndedJob, Ending, LineKey, Progress, Step
from tokenspool_shared.store.batches.store import BatchStore
from tokenspool_shared.store.database import StoreUnavailable
from tokenspool_shared.store.jobs.records import new_job_id

logger = logging.getLogger(__name__)

# A step is one script, during which Redis serves nobody else.
_STEP_JOBS = 64
_STEP_ANSWERS = 1000
_STEP_BYTES = 2**20
# Nothing announces a new worker or the end of the completion window.
_POLL_S = 0.5
_DELETED = Problem(code="cancelled", message="The line's job was deleted.", status=409)


class Driver:
    """It holds nothing that is not in the store or the file, so another can take over after any step."""

    def __init__(self, services: Services, batch: BatchRecord, pacer: Pacer, validating: asyncio.Semaphore) -> None:
        self.batch = batch
        self._services = services
        self._settings = services.settings
        self._store = BatchStore(services.database)
        self._pacer = pacer
        self._validating = validating
        self._news = asyncio.Event()

    def wake(self) -> None:
        self._news.set()

    async def run(self) -> None:
        """Returns when the batch has ended or the claim is over."""
        try:
            translator = LineTranslator(self._services, self.batch, await self._store.defaults(self.batch.id))
            if self.batch.total is not None or await self._validate(translator):
                await self._work(translator)
        except StoreUnavailable:
            raise
        except Refusal as refusal:
            await self._store.fail(self.batch, [BatchError(code=refusal.problem.code, message=str(refusal))])
        except Exception:
            # Another driver would meet the same fault, again and again. What was answered is kept.
            logger.exception("A batch failed", extra={"batch_id": self.batch.id})
            message = "The server failed on this batch. Its log has the cause."
            await self._store.fail(self.batch, [BatchError(code="internal_error", message=message)])

    async def _lines(self) -> AsyncIterator[SourceLine]:
        batch = self.batch
        pieces = FileStore(self._services.database).stream(batch.input)
        succeeded = await self._store.succeeded(batch.id)
        return lines_to_run(pieces, batch.cursor, succeeded, self._settings.max_body_bytes, self._pacer)

    async def _validate(self, translator: LineTranslator) -> bool:
        validation = Validation(translator, self._settings.max_batch_lines)
        async with self._validating:
            await validation.run(await self._lines())
        if validation.errors:
            await self._store.fail(self.batch, validation.errors)
            return False
        models = sorted(validation.models)
        return bool(await self._store.start(self.batch, validation.total, models, translator.implied_model))

    async def _work(self, translator: LineTranslator) -> None:
        settings, lines = self._settings, await self._lines()
        step = Step(self.batch.step + 1, self.batch.cursor)
        while progress := await self._store.step(self.batch, step, settings.models, settings.max_redis_fill):
            step = Step(step.number + 1, step.cursor)
            for job in progress.ended:
                await self._pacer.pause_if_due()
                _collect(step, job, progress.ending)
            await self._take(step, lines, translator, progress)
            if not progress.ended and not progress.room:
                with suppress(TimeoutError):
                    async with asyncio.timeout(_POLL_S):
                        await self._news.wait()
            self._news.clear()

    async def _take(
        self, step: Step, lines: AsyncIterator[SourceLine], translator: LineTranslator, progress: Progress
    ) -> None:
        size = 0
        for _ in range(min(progress.room, _STEP_ANSWERS if progress.ending else _STEP_JOBS)):
            source = await anext(lines)
            line = translator.parse(source.text)
            step.cursor = source.position + 1
            if progress.ending:
                step.add_error(unfinished_line(new_job_id(), line.custom_id, progress.ending))
                continue
            try:
                step.jobs.append((LineKey(source.position, line.custom_id), await translator.submission(line)))
            except StoreUnavailable:
                raise
            except Refusal as refusal:
                step.add_error(error_line(new_job_id(), line.custom_id, refusal.problem))
            if (size := size + len(source.text) + translator.defaults_bytes) > _STEP_BYTES:
                return


def _collect(step: Step, job: EndedJob, ending: Ending | None) -> None:
    record, custom_id = job.record, job.line.custom_id
    step.collected.append(job.id)
    if record and record.output:
        step.add_output(job.line, output_line(custom_id, record), record)
    elif ending and record and record.status == "cancelled":
        step.add_error(unfinished_line(job.id, custom_id, ending))
    else:
        step.add_error(error_line(job.id, custom_id, (record and record.error) or _DELETED))
