"""Sends one worker a command, and waits until it has been carried out."""

import asyncio
from contextlib import suppress

from tokenspool_api.operations.reloads import POLL_S, Reloads, load_failure
from tokenspool_shared.errors import Refusal, StoreUnavailable
from tokenspool_shared.store.fleet.store import FleetStore
from tokenspool_shared.workers import Command, WorkerReport


async def find_worker(fleet: FleetStore, name: str) -> WorkerReport:
    """By its name or its id."""
    workers = await fleet.workers()
    matches = [worker for worker in workers if name in (worker.name, worker.id)]
    if len(matches) > 1:
        message = f"Several workers are named {name!r}. Give one's id: {', '.join(each.id for each in matches)}."
        raise Refusal("worker_ambiguous", message, status=409)
    if not matches:
        known = ", ".join(worker.name for worker in workers) or "none"
        raise Refusal("worker_not_found", f"No worker is named {name[:200]!r}. Workers: {known}.", status=404)
    return matches[0]


async def send(fleet: FleetStore, worker: WorkerReport, command: Command) -> None:
    await Reloads(fleet).check_idle(worker.model)
    verdict = await fleet.command(worker.id, command)
    if verdict == "busy":
        message = f"The worker {worker.name!r} is still carrying out another command. Try again when it has."
        raise Refusal("worker_busy", message, status=409)
    if verdict == "gone":
        raise _stopped(worker)


async def outcome(fleet: FleetStore, worker: WorkerReport, command: Command) -> WorkerReport:
    """The worker's report once it has carried out the command."""
    first: WorkerReport | None = None
    while True:
        with suppress(StoreUnavailable):
            report = await fleet.worker(worker.id)
            if report is None:
                raise _stopped(worker)
            first, result = first or report, report.last_command
            ours = result if result and result.id == command.id else None
            if ours and ours.error:
                raise Refusal("load_failed", f"{load_failure(report)} It serves {report.model!r}.", status=422)
            # A later command may have run since the last look, and its result is then the only one left.
            if ours or result != first.last_command:
                return report
        await asyncio.sleep(POLL_S)


def _stopped(worker: WorkerReport) -> Refusal:
    return Refusal("worker_stopped", f"The worker {worker.name!r} stopped. Its jobs go to others.", status=409)
