"""What HTTP, Redis and Celery cost: the full path against the same engine called in-process."""

import json
import os
import subprocess
import sys
import time
from contextlib import contextmanager
from functools import partial

from bench.figures import GPU, Figure, alternate
from bench.servers import SMALL, cpu_seconds, default_stack, run_traffic
from tests.support.processes import ROOT


@contextmanager
def in_process(python=sys.executable, env=None, **settings):
    """Gives a function like `run_traffic`, less its first two arguments."""
    command = [python, "-m", "bench.direct", json.dumps(settings)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, cwd=ROOT, env=os.environ | (env or {}), text=True, **pipes) as child:

        def run(*arguments):
            print(json.dumps(arguments), file=child.stdin, flush=True)
            return json.loads(child.stdout.readline())

        run("chat", 1, 1, 0, 1)
        yield run


def compare(variants, key, clients, requests, max_tokens, rounds):
    def variant(run, number):
        return run("chat", clients, requests, 100 * clients + number, max_tokens)[key]

    return alternate({name: partial(variant, run) for name, run in variants.items()}, rounds)


def with_defaults():
    with in_process(model=SMALL) as direct, default_stack() as stack:
        api, usual = stack.api(), stack.redis.client.config_get("appendfsync")["appendfsync"]
        other = "everysec" if usual == "always" else "always"
        stack.worker(SMALL, engine="auto")

        def queue(fsync, workload, clients, requests, seed, max_tokens):
            stack.redis.client.config_set("appendfsync", fsync)
            # The two settings share a worker, so each needs prompts of its own.
            return run_traffic(api.port, SMALL, workload, clients, requests, seed + 50 * (fsync == other), max_tokens)

        variants = {"direct": direct} | {fsync: partial(queue, fsync) for fsync in (usual, other)}
        rates = compare(variants, "tokens_per_s", 16, 32, 64, rounds=5)
        times = compare(variants, "first_token_ms_p50", 1, 21, 2, rounds=5)
        for fsync, least, most in ((usual, 0.92, 10), (other, None, None)):
            name = f"135M, chat, 16 clients, appendfsync {fsync} / in-process"
            yield Figure(name, rates[fsync], "tokens/s", rates["direct"], at_least=least)
            added = times[fsync] - times["direct"]
            yield Figure(f"time added to the first token, appendfsync {fsync}", added, "ms", at_most=most)
        yield from shares(stack, api, partial(queue, usual, "chat", 16, 64, 1, 64))


def shares(stack, api, send_traffic):
    """How much of the machine each process besides the worker takes from a model on the same cores."""
    clocks = {
        "API": partial(cpu_seconds, api),
        "Redis": partial(cpu_seconds, stack.redis),
        "the clients": time.process_time,
    }
    before, start = {name: clock() for name, clock in clocks.items()}, time.perf_counter()
    send_traffic()
    machine = (time.perf_counter() - start) * os.cpu_count()
    for name, clock in clocks.items():
        yield Figure(f"share of the cores, {name}", 100 * (clock() - before[name]) / machine, "%")


def with_a_spare_core():
    """The queue's cost when it need not share a core with the model. It has no target."""
    settings = {"threads": max(1, os.cpu_count() - 1)}
    with in_process(model=SMALL, **settings) as direct, default_stack() as stack:
        api = stack.api()
        stack.worker(SMALL, engine="auto", **settings)
        variants = {"direct": direct, "queue": partial(run_traffic, api.port, SMALL)}
        rates = compare(variants, "tokens_per_s", 16, 32, 64, rounds=5)
    yield Figure("135M, chat, 16 clients, a core left free / in-process", rates["queue"], "tokens/s", rates["direct"])


def figures():
    yield from with_defaults()
    if not GPU:
        yield from with_a_spare_core()
