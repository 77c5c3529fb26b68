"""How much of each turn's history two workers serve from cache, with cache-aware routing on and off."""

import random
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from bench.figures import Figure
from bench.load import ledger
from bench.servers import SMALL, default_stack

CONVERSATIONS, TURNS, CLIENTS = 24, 4, 6


def _converse(api, seed):
    """The tokens that came from cache, and those that could have: all that the turn before had read and written."""
    rng, messages, history = random.Random(seed), [], 0
    cached = reusable = 0
    for turn in range(TURNS):
        messages.append({"role": "user", "content": f"Ledger {seed}. {ledger(rng, 3 if turn else 12)} Sum it up."})
        job = api.run(messages=messages, temperature=0, max_tokens=16)
        messages.append({"role": "assistant", "content": job["text"]})
        cached += min(job["timings"]["cached_tokens"], history)
        reusable += history
        history = job["usage"]["total_tokens"]
    return cached, reusable


def figures():
    with default_stack() as stack:
        apis = {"on": stack.api(), "off": stack.api(cache_routing=False)}
        for _ in range(2):
            stack.worker(SMALL, engine="auto", threads=1)
        for offset, (name, api) in enumerate(apis.items()):
            with ThreadPoolExecutor(CLIENTS) as clients:
                seeds = range(offset * CONVERSATIONS, (offset + 1) * CONVERSATIONS)
                cached, reusable = map(sum, zip(*clients.map(partial(_converse, api), seeds), strict=True))
            target = 90 if name == "on" else None
            yield Figure(
                f"reusable tokens served from cache, routing {name}", 100 * cached / reusable, "%", at_least=target
            )
