"""Ids and listings for files and batches."""

import secrets
import time
from collections.abc import AsyncIterator, Sequence
from typing import Literal

from tokenspool_shared.store.database import AsyncDatabase
from tokenspool_shared.store.keys import key
from tokenspool_shared.store.script import Script

_LIST = Script("bulk/indexes", "bulk/list")


def timed_id(prefix: str) -> str:
    """Unguessable, and sorted by when it was made."""
    return f"{prefix}{time.time_ns() // 1000:014x}{secrets.token_hex(12)}"


def record_fields(record_id: str | bytes, flat: Sequence[bytes]) -> dict[str, str]:
    """A hash as HGETALL gives it to a script."""
    words = [word.decode() for word in flat]
    name = record_id if isinstance(record_id, str) else record_id.decode()
    return dict(zip(words[::2], words[1::2], strict=True), id=name)


async def read_record(
    database: AsyncDatabase, kind: Literal["file", "batch"], record_id: str, owner: str | None
) -> dict[str, str] | None:
    stored = await database.command("HGETALL", key(kind, record_id))
    fields = record_fields(record_id, [word for pair in stored.items() for word in pair])
    return fields if stored and owner in (None, fields["owner"]) else None


async def walk_index(
    database: AsyncDatabase,
    kind: Literal["file", "batch"],
    owner: str | None,
    after: str | None,
    *,
    oldest_first: bool = False,
) -> AsyncIterator[dict[str, str]]:
    arguments = {"kind": kind, "owner": owner, "oldest_first": oldest_first, "count": 100}
    while True:
        records, last = await database.run(_LIST, arguments | {"after": after})
        for record in records:
            yield record_fields(*record)
        if last is None:
            return
        after = last.decode()
