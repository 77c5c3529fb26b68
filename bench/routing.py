"""How much of each turn's history two workers serve from cache, with cache-aware routing on and off."""

import random
from concurrent.futures import ThreadPoolExecutor

from bench.figures import Figure
from bench.servers import SMALL, default_stack
from bench.traffic import ledger

CONVERSATIONS, TURNS, CLIENTS = 24, 4, 6


def _converse(api, seed):
    """Yields for each turn the tokens that came from cache, and those that could have: all of the turn before."""
    rng, messages, history = random.Random(seed), [], 0
    for turn in range(TURNS):
        messages.append({"role": "user", "content": f"Ledger {seed}. {ledger(rng, 3 if turn else 12)} Sum it up."})
        job = api.run(messages=messages, temperature=0, max_tokens=16)
        messages.append({"role": "assistant", "content": job["text"]})
        yield min(job["timings"]["cached_tokens"], history), history
        history = job["usage"]["total_tokens"]


def figures():
    with default_stack() as stack, ThreadPoolExecutor(CLIENTS) as clients:
        apis = {"on": stack.api(), "off": stack.api(cache_routing=False)}
        for _ in range(2):
            stack.worker(SMALL, engine="auto", threads=1)
        for offset, (name, api) in enumerate(apis.items()):
            talks = [_converse(api, offset * CONVERSATIONS + index) for index in range(CONVERSATIONS)]
            # People answer in no fixed order. A turn sent at once would just take the slot that its last one freed.
            rng = random.Random(0)
            turns = [turn for _ in range(TURNS) for turn in clients.map(next, rng.sample(talks, len(talks)))]
            cached, reusable = map(sum, zip(*turns, strict=True))
            share, target = 100 * cached / reusable, 90 if name == "on" else None
            yield Figure(f"reusable tokens served from cache, routing {name}", share, "%", at_least=target)
