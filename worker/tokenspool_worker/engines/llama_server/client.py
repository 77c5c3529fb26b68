"""llama-server's completion route."""

import asyncio
from collections.abc import AsyncGenerator, Mapping
from typing import Any

import httpx
import orjson

from tokenspool_shared.errors import Refusal
from tokenspool_shared.sse import SseParser
from tokenspool_worker.engines.llama_server.supervisor import Supervisor


class Interrupted(Exception):
    """The server went away in mid-answer."""


class CompletionClient:
    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor
        self._http = httpx.AsyncClient(
            trust_env=False,
            verify=False,
            timeout=httpx.Timeout(None, connect=10),
            # An idle connection holds one of the server's threads.
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
        )

    async def events(self, body: Mapping[str, Any]) -> AsyncGenerator[dict[str, Any], None]:
        """Closing this closes the connection, which is what makes the server stop generating."""
        while (process := self._supervisor.running()) is None:  # noqa: ASYNC110 - the supervisor is a thread
            await asyncio.sleep(0.05)
        content = orjson.dumps({**body, "stream": True})
        try:
            async with self._http.stream(
                "POST", f"{process.url}/completion", content=content, headers=process.headers
            ) as response:
                if response.is_error:
                    _raise(orjson.loads(await response.aread())["error"])
                parser = SseParser()
                async for chunk in response.aiter_bytes():
                    for sent in parser.feed(chunk):
                        event = orjson.loads(sent.data)
                        if "error" in event:
                            _raise(event["error"])
                        yield event
                        if event["stop"]:
                            return
        except httpx.TransportError:
            await asyncio.to_thread(process.has_exited, within=1)
        raise Interrupted

    async def close(self) -> None:
        await self._http.aclose()


def _raise(error: Mapping[str, Any]) -> None:
    if error.get("code") == 400:
        raise Refusal("invalid_value", f"llama-server refused this request: {error['message'][:400]}")
    # The message of any other error may quote the output, which must stay out of the log.
    raise RuntimeError(f"llama-server answered with the error {error.get('code')} ({error.get('type')})")
