"""Sends closed-loop streaming traffic to an OpenAI-compatible server on this machine, and prints one JSON line.

    python -m bench.traffic PORT --model NAME --workload chat --clients 16 --requests 32

Workloads (greedy, at most --max-tokens new tokens, distinct prompts for each --seed):
  chat    short open questions: decode-bound
  prefix  one ~1,000-token system prompt shared by every request: rewards prefix caching
  edit    rewrite a passage with one change: rewards speculation

Tokens are counted from the server's `usage`, and characters by this client as a cross-check.
"""

import argparse
import asyncio
import json
import random
import statistics
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass

import aiohttp

from tokenspool_shared.sse import SseParser

TOPICS = [
    "glaciers",
    "sourdough",
    "chess openings",
    "tides",
    "bridges",
    "vaccines",
    "jazz",
    "volcanoes",
    "compilers",
    "bees",
    "inflation",
    "telescopes",
    "the printing press",
    "coral reefs",
    "railways",
    "sleep",
    "cryptography",
    "deserts",
]
FORMS = ["Write a long essay about", "Explain in great detail", "Tell a long story involving", "Give a full history of"]
TOWNS = ["Alder", "Birch", "Cedar", "Dover", "Elm", "Fenwick", "Grove", "Harbor"]
GOODS = ["apples", "bolts", "candles", "drums", "engines", "flour", "glass", "honey"]


@dataclass
class Reply:
    first_token_s: float
    total_s: float
    tokens: int
    characters: int


def ledger(rng: random.Random, lines: int) -> str:
    return " ".join(
        f"The depot in {rng.choice(TOWNS)} shipped {rng.randint(2, 99)} crates of {rng.choice(GOODS)} on Monday."
        for _ in range(lines)
    )


def conversations(workload: str, count: int, seed: int) -> list[list[dict[str, str]]]:
    rng = random.Random(seed)
    system = f"Ledger {seed}. {ledger(rng, 60)}" if workload == "prefix" else "You are a helpful assistant."
    result = []
    for index in range(count):
        if workload == "edit":
            ask = f"Repeat this text exactly, replacing Monday with Friday:\n\n{ledger(rng, 8)}"
        else:
            ask = f"{rng.choice(FORMS)} {rng.choice(TOPICS)} and {rng.choice(TOPICS)}."
        user = f"Request {seed}-{index}. {ask}"
        result.append([{"role": "system", "content": system}, {"role": "user", "content": user}])
    return result


async def chat_chunks(response: aiohttp.ClientResponse) -> AsyncIterator[dict]:
    parser = SseParser()
    async for received in response.content.iter_any():
        for event in parser.feed(received):
            if event.data != b"[DONE]":
                yield json.loads(event.data)


async def stream(session: aiohttp.ClientSession, url: str, body: dict) -> Reply:
    start, first, tokens, characters = time.perf_counter(), None, None, 0
    async with session.post(url, json=body) as response:
        if response.status != 200:
            raise RuntimeError(f"HTTP {response.status}: {await response.text()}")
        async for chunk in chat_chunks(response):
            if chunk.get("usage"):
                tokens = chunk["usage"]["completion_tokens"]
            if chunk.get("choices") and (text := chunk["choices"][0]["delta"].get("content")):
                first = first or time.perf_counter()
                characters += len(text)
    if tokens is None or first is None:
        raise RuntimeError("the stream ended without text or without usage")
    return Reply(first - start, time.perf_counter() - start, tokens, characters)


async def run(args: argparse.Namespace) -> dict[str, object]:
    url = f"http://127.0.0.1:{args.port}/v1/chat/completions"
    common = {
        "model": args.model,
        "temperature": 0,
        "max_tokens": args.max_tokens,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    waiting = conversations(args.workload, args.requests, args.seed)
    replies: list[Reply] = []

    async def client(session: aiohttp.ClientSession) -> None:
        while waiting:
            replies.append(await stream(session, url, common | {"messages": waiting.pop()}))

    # One connection a request: llama-server closes a connection after a stream without saying so.
    connector = aiohttp.TCPConnector(limit=0, force_close=True)
    async with aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout(total=args.timeout)) as session:
        await stream(session, url, common | {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 8})
        start = time.perf_counter()
        await asyncio.gather(*(client(session) for _ in range(args.clients)))
        elapsed = time.perf_counter() - start

    tokens = sum(reply.tokens for reply in replies)
    return {
        "workload": args.workload,
        "clients": args.clients,
        "tokens": tokens,
        "tokens_per_s": round(tokens / elapsed, 1),
        "characters_per_s": round(sum(reply.characters for reply in replies) / elapsed),
        "first_token_ms_p50": round(1000 * statistics.median(reply.first_token_s for reply in replies), 1),
        "seconds": round(elapsed, 1),
    }


def parse_arguments(words: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("port", type=int)
    parser.add_argument("--model", required=True)
    parser.add_argument("--workload", choices=["chat", "prefix", "edit"], default="chat")
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument("--requests", type=int, default=32)
    parser.add_argument("--max-tokens", type=int, default=64)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--timeout", type=float, default=300, help="seconds allowed for one request")
    return parser.parse_args(words)


if __name__ == "__main__":
    print(json.dumps(asyncio.run(run(parse_arguments()))))
