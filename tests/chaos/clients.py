"""Clients that submit, read, cancel and reconnect, and keep everything that they saw."""

import asyncio
import itertools
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

import aiohttp

from tests.support.stack import Event, parse_events

_PATIENCE_S = 180


@dataclass(frozen=True)
class Task:
    """What one client does. The counts are of events read."""

    number: int
    body: dict
    readers: int
    reconnect_after: int | None
    cancel_after: int | None

    @classmethod
    def draw(cls, number, random):
        long = random.random() < 0.1
        tokens = random.randint(50, 100) if long else random.randint(1, 20)
        body = {"prompt": "[pace:0.02]" if long else "go", "max_tokens": tokens, "seed": number}
        body["priority"] = random.choices(["high", "normal", "batch"], [1, 6, 3])[0]
        body["n"] = random.choices([1, 2], [9, 1])[0]
        if random.random() < 0.03:
            body["timeout"] = random.uniform(0.01, 1)
        return cls(
            number,
            body,
            readers=random.choices([1, 2], [9, 1])[0],
            reconnect_after=random.randint(1, tokens) if random.random() < 0.2 else None,
            cancel_after=random.randint(1, tokens) if random.random() < 0.05 else None,
        )


@dataclass
class Reading:
    """One reader's logged events over all its connections, and the times between which it waited longest."""

    events: list[Event] = field(default_factory=list)
    pause: tuple[float, float] = (0, 0)
    last_token_at: float | None = None

    def add(self, event):
        self.events.append(event)
        if event.type == "token":
            now = time.monotonic()
            if self.last_token_at and now - self.last_token_at > self.pause[1] - self.pause[0]:
                self.pause = (self.last_token_at, now)
            self.last_token_at = now

    @property
    def ended(self):
        return bool(self.events) and self.events[-1].type in ("done", "error")


@dataclass
class Witness:
    task: Task
    job: dict | None = None
    readings: list[Reading] = field(default_factory=list)
    complaints: list[str] = field(default_factory=list)


class Clients:
    def __init__(self, session, urls):
        self._session = session
        self._urls = itertools.cycle(urls)

    async def carry_out(self, witness):
        task = witness.task
        with _complaining(witness):
            async with asyncio.timeout(_PATIENCE_S):
                headers = {"Idempotency-Key": str(task.number)}
                witness.job = await self._post("/v1/jobs", json=task.body, headers=headers)
                first = self._read(witness, task.reconnect_after, task.cancel_after)
                await asyncio.gather(first, *(self._read(witness) for _ in range(1, task.readers)))

    async def read_again(self, witness):
        with _complaining(witness):
            async with asyncio.timeout(_PATIENCE_S):
                await self._read(witness)

    async def _post(self, path, **options):
        while True:
            with suppress(aiohttp.ClientError):
                async with self._session.post(next(self._urls) + path, **options) as response:
                    if response.status != 503:
                        assert response.status in (200, 202), f"POST {path} got {response.status}"
                        return await response.json()
            await asyncio.sleep(0.1)

    async def _read(self, witness, reconnect_after=None, cancel_after=None):
        witness.readings.append(reading := Reading())
        while True:
            headers = {"Last-Event-ID": str(reading.events[-1].id)} if reading.events else {}
            with suppress(aiohttp.ClientError):
                async with self._session.get(next(self._urls) + witness.job["stream_url"], headers=headers) as response:
                    assert response.status == 200, f"a stream got {response.status}"
                    async for event in _events(response):
                        reading.add(event)
                        if len(reading.events) == cancel_after:
                            await self._post(f"/v1/jobs/{witness.job['id']}/cancel")
                        if len(reading.events) == reconnect_after:
                            break
            if reading.ended:
                return
            await asyncio.sleep(0.05)


async def _events(response):
    rest = b""
    async for data in response.content.iter_any():
        whole, mark, rest = (rest + data).rpartition(b"\n\n")
        for event in parse_events((whole + mark).decode().split("\n")):
            if event.type != "queued":
                yield event


@contextmanager
def _complaining(witness):
    try:
        yield
    except AssertionError as error:
        witness.complaints.append(str(error))
    except TimeoutError:
        witness.complaints.append(f"no end within {_PATIENCE_S} s")
