"""Files, kept as lists of chunks."""

import secrets
from collections.abc import AsyncIterator
from dataclasses import dataclass

from tokenspool_shared.errors import Refusal, StoreFull, StoreUnavailable
from tokenspool_shared.store.batches.indexes import IndexedStore, timed_id
from tokenspool_shared.store.constants import CHUNK_BYTES
from tokenspool_shared.store.core import Reply, Script, key
from tokenspool_shared.store.database import AsyncDatabase

_MOST_CHUNKS = 64


def new_file_id() -> str:
    return timed_id("file-")


class ContentGone(Refusal):
    def __init__(self) -> None:
        super().__init__("file_not_found", "The file's content was deleted or has expired.", status=404)


@dataclass(frozen=True, slots=True)
class Content:
    """The first `chunks` chunks of a list that only grows."""

    name: str
    chunks: int


class FileRecord(Reply):
    id: str
    owner: str
    filename: str
    purpose: str
    bytes: int
    created_at: float
    expires_at: float
    content: str
    chunks: int


_APPEND = Script[str]("batches.files.append")
_COMPLETE = Script[FileRecord | None]("batches.files.complete")
_DELETE = Script[bool | None]("batches.files.delete")


class Upload:
    """Content on its way in. If it is neither added nor discarded, it expires."""

    def __init__(self, database: AsyncDatabase, max_fill: float) -> None:
        self._database = database
        self._max_fill = max_fill
        self._name = secrets.token_hex(16)
        self._buffer = bytearray()
        self._chunks = 0
        self.size = 0

    async def write(self, data: bytes) -> None:
        self._buffer += data
        self.size += len(data)
        while len(self._buffer) >= CHUNK_BYTES:
            await self._store_chunk()

    async def add(self, owner: str, filename: str, purpose: str, ttl: float, lifetime: int | None) -> FileRecord:
        """Make the upload a file. A batch keeps it past `ttl`, but not past `lifetime`."""
        if self._buffer:
            await self._store_chunk()
        file = {"owner": owner, "filename": filename, "purpose": purpose, "bytes": self.size}
        file |= {"content": self._name, "chunks": self._chunks}
        arguments = {"id": new_file_id(), "file": file, "ttl": ttl, "lifetime": lifetime}
        if record := await self._database.run(_COMPLETE, arguments):
            return record
        raise self._lost()

    async def discard(self) -> None:
        await self._database.command("UNLINK", key("content", self._name))

    async def _store_chunk(self) -> None:
        arguments = {"content": self._name, "index": self._chunks, "max_fill": self._max_fill}
        result = await self._database.run(_APPEND, arguments, bytes(self._buffer[:CHUNK_BYTES]))
        if result != "stored":
            raise StoreFull if result == "store_full" else self._lost()
        del self._buffer[:CHUNK_BYTES]
        self._chunks += 1

    def _lost(self) -> StoreUnavailable:
        return StoreUnavailable("upload_lost", "The start of the upload was lost, after a long pause or a failover.")


class FileStore(IndexedStore[FileRecord]):
    _kind, _record = "file", FileRecord

    async def delete(self, file_id: str, owner: str | None) -> bool:
        return bool(await self._database.run(_DELETE, {"id": file_id, "owner": owner}))

    async def stream(self, content: Content) -> AsyncIterator[bytes]:
        """Pieces of about a chunk's size. A batch's output has many small chunks, which are read together."""
        start, count = 0, 1
        while start < content.chunks:
            stop = min(start + count, content.chunks)
            chunks = await self._database.command("LRANGE", key("content", content.name), start, stop - 1)
            if len(chunks) != stop - start:
                raise ContentGone
            start, count = stop, min(_MOST_CHUNKS, max(1, CHUNK_BYTES // max(map(len, chunks))))
            yield b"".join(chunks)
