"""Whether every live process understands a feature."""

from collections.abc import Set

from tokenspool_shared.errors import ProblemError
from tokenspool_shared.features import by_process
from tokenspool_shared.store.core import Reply, Script
from tokenspool_shared.store.database import AsyncDatabase


class OlderProcess(Reply):
    """A live process that lacks a feature: the worker of this name, or else an API process."""

    feature: str
    worker: str | None = None

    def error(self) -> ProblemError:
        process = f"the worker {self.worker!r}" if self.worker else "an API process"
        message = (
            f"This request needs the feature `{self.feature}`, which {process} of an older release lacks. "
            "Try again once that process is updated or stopped."
        )
        return ProblemError("mixed_releases", message, status=503, retry_after=5)


_OLDER_PROCESS = Script[OlderProcess | None]("features.older_process")


async def older_process(database: AsyncDatabase, needs: Set[str], model: str | None = None) -> OlderProcess | None:
    """An API process, or a worker of `model`, that lacks one of these features."""
    return await database.run(_OLDER_PROCESS, by_process(needs) | {"model": model}) if needs else None
