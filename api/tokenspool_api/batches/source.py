"""The lines of a batch's file."""

from collections.abc import AsyncIterator
from typing import NamedTuple

from tokenspool_api.batches.pacer import Pacer
from tokenspool_shared.text_files import LineSplitter


class SourceLine(NamedTuple):
    """`number` is what an editor shows. `position` counts the lines that are not blank, from 0."""

    position: int
    number: int
    text: bytes


def _is_set(bits: bytes, position: int) -> bool:
    byte, bit = divmod(position, 8)
    return byte < len(bits) and bool(bits[byte] & 0x80 >> bit)


async def _numbered(pieces: AsyncIterator[bytes], longest: int, pacer: Pacer) -> AsyncIterator[tuple[int, bytes]]:
    piece = await anext(pieces, b"")
    splitter = LineSplitter(piece, longest)
    while True:
        for line in splitter.feed(piece, last=not piece):
            await pacer.pause_if_due()
            yield line
        if not piece:
            return
        piece = await anext(pieces, b"")


async def lines_to_run(
    pieces: AsyncIterator[bytes], cursor: int, succeeded: bytes, longest: int, pacer: Pacer
) -> AsyncIterator[SourceLine]:
    """The lines from `cursor` on, without those that succeeded before a retry."""
    position = 0
    async for number, text in _numbered(pieces, longest, pacer):
        if position >= cursor and not _is_set(succeeded, position):
            yield SourceLine(position, number, text)
        position += 1
