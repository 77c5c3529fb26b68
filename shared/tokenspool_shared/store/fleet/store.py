"""Models and workers as the API sees them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, cast

from tokenspool_shared.models import Alias, ModelConfig, ModelInfo, Reload
from tokenspool_shared.store.database import AsyncDatabase
from tokenspool_shared.store.fleet.table import Table
from tokenspool_shared.store.script import Script
from tokenspool_shared.workers import Command, WorkerReport

_MODELS, _WORKERS, _COMMAND = map(Script, ("models", "workers", "command"))
_FIND_WORKER, _RETIRE, _FAIL_RETIRED = map(Script, ("fleet/find_worker", "fleet/retire", "fleet/fail_retired"))


@dataclass(frozen=True, slots=True)
class KnownModel:
    """`info` is None until a worker has served the model. `workers` counts the ready ones."""

    name: str
    info: ModelInfo | None
    workers: int
    queued: int
    running: int


class FleetStore:
    def __init__(self, database: AsyncDatabase) -> None:
        self._database = database
        self.configs = Table(database, "configs", ModelConfig)
        self.aliases = Table(database, "aliases", Alias)
        self.reloads = Table(database, "reloads", Reload)

    async def models(self, declared: Sequence[str]) -> list[KnownModel]:
        rows = await self._database.run(_MODELS, {"declared": declared})
        return [
            KnownModel(name.decode(), ModelInfo.model_validate_json(info) if info else None, *counts)
            for name, info, *counts in sorted(rows)
        ]

    async def workers(self) -> list[WorkerReport]:
        reports = map(WorkerReport.model_validate_json, await self._database.run(_WORKERS, {}))
        return sorted(reports, key=lambda report: report.name)

    async def worker(self, worker_id: str) -> WorkerReport | None:
        """None only once the worker has left or died, and not while it is merely silent."""
        report = await self._database.run(_FIND_WORKER, {"worker": worker_id})
        return WorkerReport.model_validate_json(report) if report else None

    async def command(self, worker_id: str, command: Command) -> Literal["sent", "busy", "gone"]:
        """The worker's report names the command in `last_command` once it is carried out."""
        reply = await self._database.run(_COMMAND, {"worker": worker_id}, command.to_json())
        return cast(Literal["sent", "busy", "gone"], reply.decode())

    async def retire(self, model: str) -> int:
        """Forget a model and its config. Gives the number of its queued jobs, which `fail_retired` ends."""
        return int(await self._database.run(_RETIRE, {"model": model}))

    async def fail_retired(self) -> bool:
        """Fail some of the jobs that are queued for retired models. True where more may be left."""
        return bool(await self._database.run(_FAIL_RETIRED, {}))
