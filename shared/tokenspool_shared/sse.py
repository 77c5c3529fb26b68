"""Parses server-sent events."""

from collections.abc import Iterator
from typing import NamedTuple


class ServerSentEvent(NamedTuple):
    """One event. Its `id` is its own, and is not carried over from an earlier event as a browser's is."""

    name: str
    data: bytes
    id: str | None


class SseParser:
    """Turns the chunks of one response into events, wherever they are cut. An event that never ends is dropped.

    It splits bytes, since httpx's line reader also splits at Unicode's separators, which JSON may hold.
    """

    def __init__(self) -> None:
        self._unended_line = b""
        self._fields: dict[bytes, str] = {}
        self._data: list[bytes] = []

    def feed(self, chunk: bytes) -> Iterator[ServerSentEvent]:
        *lines, self._unended_line = (self._unended_line + chunk).split(b"\n")
        for raw_line in lines:
            if line := raw_line.removesuffix(b"\r"):
                name, _, value = line.partition(b":")
                value = value.removeprefix(b" ")
                if name == b"data":
                    self._data.append(value)
                else:
                    self._fields[name] = value.decode()
                continue
            fields, data, self._fields, self._data = self._fields, self._data, {}, []
            if data:
                yield ServerSentEvent(fields.get(b"event", "message"), b"\n".join(data), fields.get(b"id"))
