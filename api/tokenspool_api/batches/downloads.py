"""Stored content as a response."""

from collections.abc import AsyncIterator, Sequence
from typing import Any
from urllib.parse import quote

from starlette.responses import StreamingResponse

from tokenspool_shared.store.batches.files import Content, FileStore

DOWNLOAD: dict[int | str, dict[str, Any]] = {
    200: {"description": "JSON Lines.", "content": {"application/octet-stream": {}}}
}


async def download(files: FileStore, contents: Sequence[Content], size: int, filename: str) -> StreamingResponse:
    """The length is declared, so that a download cut short by a deletion or an outage never looks whole."""
    pieces = (piece for content in contents async for piece in files.stream(content))
    first = await anext(pieces, b"")

    async def body() -> AsyncIterator[bytes]:
        yield first
        async for piece in pieces:
            yield piece

    headers = {
        "Content-Length": str(size),
        "Content-Disposition": f"attachment; filename*=UTF-8''{quote(filename, safe='')}",
        "X-Content-Type-Options": "nosniff",
    }
    return StreamingResponse(body(), headers=headers, media_type="application/octet-stream")
