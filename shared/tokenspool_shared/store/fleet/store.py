"""Models and workers as the API sees them."""

from collections.abc import Sequence
from typing import Literal

from pydantic import Json

from tokenspool_shared.models import Alias, ModelConfig, ModelInfo, Reload
from tokenspool_shared.store.core import Reply, Script
from tokenspool_shared.store.database import AsyncDatabase
from tokenspool_shared.store.fleet.table import Table
from tokenspool_shared.workers import Command, WorkerReport

CommandState = Literal["sent", "busy", "gone"]


class KnownModel(Reply):
    """A model and its queue. `info` is None until a worker has served it. `workers` counts the ready ones."""

    name: str
    info: Json[ModelInfo] | None = None
    workers: int
    queued: int
    running: int


_MODELS = Script[list[KnownModel]]("fleet.store.models")
_WORKERS = Script[list[Json[WorkerReport]]]("fleet.store.workers")
_FIND_WORKER = Script[Json[WorkerReport] | None]("fleet.store.find_worker")
_COMMAND = Script[CommandState]("fleet.store.command")
_RETIRE = Script[int]("fleet.store.retire")
_FAIL_RETIRED = Script[bool | None]("fleet.store.fail_retired")


class FleetStore:
    def __init__(self, database: AsyncDatabase) -> None:
        self._database = database
        self.configs = Table(database, "configs", ModelConfig)
        self.aliases = Table(database, "aliases", Alias)
        self.reloads = Table(database, "reloads", Reload)

    async def models(self, declared: Sequence[str]) -> list[KnownModel]:
        return sorted(await self._database.run(_MODELS, {"declared": declared}), key=lambda model: model.name)

    async def workers(self) -> list[WorkerReport]:
        return sorted(await self._database.run(_WORKERS, {}), key=lambda report: report.name)

    async def worker(self, worker_id: str) -> WorkerReport | None:
        """None only once the worker has left or died, and not while it is merely silent."""
        return await self._database.run(_FIND_WORKER, {"worker": worker_id})

    async def command(self, worker_id: str, command: Command) -> CommandState:
        """The worker's report names the command in `last_command` once it is carried out."""
        return await self._database.run(_COMMAND, {"worker": worker_id}, command.to_json())

    async def retire(self, model: str) -> int:
        """Forget a model and its config. Gives the number of its queued jobs, which `fail_retired` ends."""
        return await self._database.run(_RETIRE, {"model": model})

    async def fail_retired(self) -> bool:
        """Fail some of the jobs that are queued for retired models. True where more may be left."""
        return bool(await self._database.run(_FAIL_RETIRED, {}))
