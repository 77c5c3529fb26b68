"""Turns the asyncio streams of an engine that decodes elsewhere into steps."""

import asyncio
import logging
import queue
import threading
from collections.abc import AsyncGenerator, Coroutine
from concurrent.futures import Future
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any, TypeVar

from tokenspool_shared.errors import Problem, Refusal
from tokenspool_worker.engines.decoding.requests import merge_updates
from tokenspool_worker.engines.interface import Update

log = logging.getLogger(__name__)

T = TypeVar("T")

# A token ends the wait at once. This bounds how long a new sequence waits to be added.
_WAIT_SECONDS = 0.005
_FAILED = Problem(code="engine_error", message="The engine failed on this job. See the worker's log.", status=500)


class EngineDied(Exception):
    """Raised by a stream to say that no sequence can go on."""


@dataclass(eq=False, slots=True)
class _Stream:
    """Compared by identity, so that a late update of an aborted sequence never reaches a new one with the same id."""

    tokens: int
    task: Future[None] | None = None


class SequenceStreams:
    """Owns an event loop on a thread. `add`, `abort` and `step` belong to the engine's one thread."""

    def __init__(self, name: str) -> None:
        self._streams: dict[str, _Stream] = {}
        self._inbox: queue.SimpleQueue[list[tuple[_Stream, Update]]] = queue.SimpleQueue()
        self._outbox: list[tuple[_Stream, Update]] | None = None
        self._death: EngineDied | None = None
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name=name, daemon=True)
        self._thread.start()

    @property
    def sequences(self) -> int:
        return len(self._streams)

    @property
    def tokens(self) -> int:
        return sum(stream.tokens for stream in list(self._streams.values()))

    def submit(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    def add(self, sequence_id: str, tokens: int, updates: AsyncGenerator[Update, None]) -> None:
        self.abort(sequence_id)
        stream = self._streams[sequence_id] = _Stream(tokens)
        stream.task = self.submit(self._follow(sequence_id, stream, updates))

    def abort(self, sequence_id: str) -> None:
        stream = self._streams.pop(sequence_id, None)
        if stream and stream.task:
            stream.task.cancel()

    def step(self) -> list[Update] | None:
        if self._death:
            raise self._death
        try:
            received = self._inbox.get(timeout=_WAIT_SECONDS)
        except queue.Empty:
            return None
        while not self._inbox.empty():
            received += self._inbox.get()
        updates: dict[str, Update] = {}
        for stream, update in received:
            if self._streams.get(update.id) is stream:
                stream.tokens += len(update.token_ids)
                updates[update.id] = merge_updates(updates[update.id], update) if update.id in updates else update
                if update.finish or update.error:
                    del self._streams[update.id]
        return list(updates.values())

    def note_progress(self) -> None:
        """Say, from the loop, that the engine did work that yielded no token."""
        if self._streams:
            self._open_outbox()

    def close(self, last: Coroutine[Any, Any, None]) -> None:
        """Cancel every stream, run `last` on the loop, and stop it."""
        if self._loop.is_closed():
            last.close()
            return
        self._streams.clear()
        try:
            self.submit(_cancel_others()).result()
            self.submit(last).result()
        finally:
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()

    async def _follow(self, sequence_id: str, stream: _Stream, updates: AsyncGenerator[Update, None]) -> None:
        try:
            async with aclosing(updates):
                async for update in updates:
                    self._open_outbox().append((stream, update))
        except EngineDied as death:
            self._death = death
        except Refusal as refusal:
            self._open_outbox().append((stream, Update(sequence_id, error=refusal.problem)))
        except Exception:
            log.exception("Sequence %s failed", sequence_id)
            self._open_outbox().append((stream, Update(sequence_id, error=_FAILED)))

    def _open_outbox(self) -> list[tuple[_Stream, Update]]:
        # The streams that one engine step woke all run in one turn of the loop, so they cross threads together.
        if self._outbox is None:
            self._outbox = []
            self._loop.call_soon(self._send_outbox)
        return self._outbox

    def _send_outbox(self) -> None:
        self._inbox.put(self._outbox or [])
        self._outbox = None


async def _cancel_others() -> None:
    others = asyncio.all_tasks() - {asyncio.current_task()}
    for task in others:
        task.cancel()
    if others:
        await asyncio.wait(others, timeout=5)
