"""One worker's life: load a model, run jobs on it, obey commands, and leave without losing a job."""

import gc
import logging
import queue
import secrets
import time
from collections.abc import Callable

from tokenspool_shared.errors import StartError
from tokenspool_shared.models import EngineLoad
from tokenspool_shared.requests import JOB_REQUEST, wrong_kind
from tokenspool_shared.settings.worker import WorkerSettings
from tokenspool_shared.store.database import Database
from tokenspool_shared.store.jobs.claims import ClaimStore
from tokenspool_shared.workers import Command, CommandResult, WorkerReport, WorkerState
from tokenspool_worker.engines.interface import LoadedGenerator
from tokenspool_worker.engines.registry import load_model
from tokenspool_worker.runtime import load_options
from tokenspool_worker.runtime.attempts import Attempt, Attempts
from tokenspool_worker.runtime.batch import Batch
from tokenspool_worker.runtime.consumer import consume
from tokenspool_worker.runtime.encoding_batch import EncodingBatch
from tokenspool_worker.runtime.generation_batch import GenerationBatch
from tokenspool_worker.runtime.gpus import Gpus
from tokenspool_worker.runtime.heartbeat import Heartbeat
from tokenspool_worker.runtime.preparation import preparing
from tokenspool_worker.runtime.writer import Writer, persistently

logger = logging.getLogger(__name__)

# How long a command waits for jobs that could not continue elsewhere.
_FINISH_S = 600
_ENCODER_STEP_TOKENS = 2048


class Worker:
    def __init__(self, flags: WorkerSettings, spawn: Callable[[str, Callable[[], None]], None]) -> None:
        """`spawn` starts a named thread whose failure ends the process."""
        self._id = secrets.token_hex(8)
        self._spawn = spawn
        self._flags = self._chosen = self._settings = flags
        self._store = ClaimStore(Database(flags), self._id, flags.name, flags.lease)
        self._attempts = Attempts()
        self._writer = Writer(self._store, self._attempts)
        self._commands: queue.SimpleQueue[Command] = queue.SimpleQueue()
        self._heartbeat = Heartbeat(self._store, self._attempts, flags.lease, self._report, self._commands.put)
        self._gpus = Gpus()
        self._batch: Batch | None = None
        self._state: WorkerState = "loading"
        self._last_command: CommandResult | None = None

    def is_ready(self) -> bool:
        return self._heartbeat.connected and self._heartbeat.reported == "ready"

    def stalled_for(self) -> float | None:
        """None while no model is loaded."""
        batch = self._batch
        if batch is None:
            return None
        joins = [since for attempt in self._attempts.all() for since in attempt.preparing_since.copy()]
        return max(batch.stalled_for(), time.monotonic() - min(joins) if joins else 0)

    def run(self) -> None:
        self._settings = self._configured(self._flags)
        self._spawn("heartbeat", self._heartbeat.run)
        self._spawn("control", self._heartbeat.listen)
        self._spawn("writer", self._writer.run)
        self._spawn("celery", lambda: consume(self._flags, self._id, self._run_job))
        try:
            self._load(self._settings)
        except StartError as error:
            model = self._settings.public_name
            if not persistently(self._store.config, model).load:
                raise
            mend = f"Load options are stored for this model; DELETE /admin/models/{model}/config drops them."
            raise StartError(f"{error} {mend}") from error
        while True:
            command = self._commands.get()
            self._last_command = CommandResult(id=command.id, error=self._obey(command))
            self._heartbeat.nudge()

    def leave(self, *, crashed: bool) -> None:
        deadline = time.monotonic() + self._flags.grace_period * 0.8
        if not crashed:
            self._hand_over(deadline - self._flags.grace_period * 0.2)
        self._heartbeat.leave(crashed=crashed, deadline=deadline)
        if batch := self._batch:
            batch.close(1 if crashed else deadline - time.monotonic())

    def _report(self) -> WorkerReport:
        settings, batch = self._settings, self._batch
        reserved = settings.reserved_slots
        if reserved is None:
            reserved = min(4, max(1, settings.slots // 16))
        return WorkerReport(
            id=self._id,
            name=settings.name,
            model=settings.public_name,
            engine=batch.info.engine if batch else settings.engine,
            state=self._state,
            slots=settings.slots,
            reserved_slots=min(reserved, settings.slots - 1),
            running=len(self._attempts.all()),
            load=batch.load() if batch else EngineLoad(),
            details=batch.info if batch else None,
            load_options=load_options.live_options(settings),
            gpus=self._gpus.read(),
            last_command=self._last_command,
        )

    def _run_job(self, job_id: str) -> tuple[str, str | None]:
        claim = persistently(self._store.claim, job_id, secrets.token_hex(8))
        if isinstance(claim, str):
            return claim, None
        attempt, batch = Attempt(claim), self._batch
        self._attempts.add(attempt)
        if batch:
            self._join(batch, attempt)
        attempt.over.wait()
        if batch:
            batch.leave(attempt)
        code = attempt.problem.code if attempt.problem else None
        fields = {"job_id": job_id, "attempt": claim.attempt, "status": attempt.status}
        logger.info("Attempt ended", extra=fields | ({"code": code} if code else {}))
        return attempt.status, code

    def _join(self, batch: Batch, attempt: Attempt) -> None:
        with preparing(attempt, self._writer):
            request = JOB_REQUEST.validate_json(attempt.claim.request)
            if request.kind != batch.info.kind:
                raise wrong_kind(self._settings.public_name, batch.info.kind, request.kind)
            batch.join(attempt, request)

    def _configured(self, flags: WorkerSettings) -> WorkerSettings:
        return load_options.with_config(flags, lambda model: persistently(self._store.config, model))

    def _load(self, settings: WorkerSettings) -> None:
        self._settings, self._state = settings, "loading"
        self._heartbeat.nudge()
        logger.info("Loading %s", settings.model)
        model = load_model(settings)
        batch: Batch
        if isinstance(model, LoadedGenerator):
            batch = GenerationBatch(model, settings.name, self._store, self._writer, self._heartbeat.nudge)
        else:
            batch = EncodingBatch(model, settings.name, self._writer, settings.step_tokens or _ENCODER_STEP_TOKENS)
        self._spawn("engine", batch.run)
        self._batch, self._state = batch, "ready"
        self._heartbeat.nudge()
        logger.info("Serving %s on the %s engine", settings.public_name, model.info.engine)

    def _unload(self) -> None:
        batch, self._batch = self._batch, None
        if batch and not batch.close(self._flags.stall_timeout):
            raise RuntimeError("the engine did not close")
        del batch
        gc.collect()

    def _hand_over(self, deadline: float, *, finish_all: bool = False) -> None:
        """Give every job to other workers, but finish those here that could not continue there."""
        staying = [attempt for attempt in self._attempts.all() if finish_all or not attempt.portable]
        self._heartbeat.keep = {attempt.claim.job_id for attempt in staying}
        self._state = "draining"
        self._heartbeat.nudge()
        for attempt in staying:
            attempt.over.wait(max(0, deadline - time.monotonic()))
        self._heartbeat.keep = ()

    def _obey(self, command: Command) -> str | None:
        """Gives the reason where the command failed. The old model is then back."""
        if command.action == "drain":
            self._hand_over(time.monotonic() + _FINISH_S)
            return None
        old, chosen = self._settings, self._chosen
        try:
            if command.model:
                chosen = load_options.for_model(self._flags, command.model, command.served_name)
            new = self._configured(chosen)
        except StartError as error:
            return str(error)
        other_weights = new.public_name == old.public_name and (new.model, new.revision) != (old.model, old.revision)
        self._hand_over(time.monotonic() + _FINISH_S, finish_all=other_weights)
        while not self._heartbeat.beat():
            time.sleep(0.1)
        self._unload()
        try:
            self._load(new)
        except Exception as error:
            logger.error("Could not load %s: %s", new.model, error, exc_info=not isinstance(error, StartError))
            reason = str(error) or type(error).__name__
        else:
            self._chosen = chosen
            return None
        gc.collect()
        self._load(old)
        return reason
