"""Ids and listings for files and batches."""

import secrets
import time
from collections.abc import AsyncIterator
from typing import Any, Generic, TypeVar

from tokenspool_shared.store.core import Page, Reply, Script
from tokenspool_shared.store.database import AsyncDatabase

R = TypeVar("R", bound=Reply)

_READ = Script[Any]("batches.indexes.read")
_LIST = Script[Page[Any]]("batches.indexes.list")


def timed_id(prefix: str) -> str:
    """An id that is unguessable, and sorts by when it was made."""
    return f"{prefix}{time.time_ns() // 1000:014x}{secrets.token_hex(12)}"


class IndexedStore(Generic[R]):
    """Reads and lists records of one kind. An `owner` of None stands for every owner."""

    _kind: str
    _record: type[R]

    def __init__(self, database: AsyncDatabase) -> None:
        self._database = database

    async def read(self, record_id: str, owner: str | None) -> R | None:
        reply = await self._database.run(_READ, {"kind": self._kind, "id": record_id, "owner": owner})
        return self._record.model_validate(reply) if reply else None

    async def walk(self, owner: str | None, after: str | None, *, oldest_first: bool = False) -> AsyncIterator[R]:
        arguments = {"kind": self._kind, "owner": owner, "oldest_first": oldest_first, "count": 100}
        while True:
            page = await self._database.run(_LIST, arguments | {"after": after})
            for entry in page.entries:
                yield self._record.model_validate(entry)
            if not (after := page.next):
                return
