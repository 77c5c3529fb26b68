"""What HTTP, Redis and Celery cost: the full path against the same engine called in-process."""

import json
import os
import subprocess
import sys
from contextlib import contextmanager
from functools import partial

from bench.figures import Figure, alternate
from bench.servers import SMALL, default_stack, run_load
from tests.support.processes import ROOT


@contextmanager
def in_process(python=sys.executable, env=None, **settings):
    """Gives a function like `run_load`, less its first two arguments."""
    command = [python, "-m", "bench.direct", json.dumps(settings)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, cwd=ROOT, env=os.environ | (env or {}), text=True, **pipes) as child:

        def run(*arguments):
            print(json.dumps(arguments), file=child.stdin, flush=True)
            return json.loads(child.stdout.readline())

        run("chat", 1, 1, 0, 1)
        yield run


def compare(rivals, key, clients, requests, max_tokens, rounds):
    def rival(run, number):
        return run("chat", clients, requests, 100 * clients + number, max_tokens)[key]

    return alternate({name: partial(rival, run) for name, run in rivals.items()}, rounds)


def figures():
    with in_process(model=SMALL) as direct, default_stack() as stack:
        api = stack.api()
        stack.worker(SMALL, engine="auto")
        rivals = {"queue": partial(run_load, api.port, SMALL), "direct": direct}
        rates = compare(rivals, "tokens_per_s", 16, 32, 64, rounds=5)
        yield Figure("135M, chat, 16 clients / in-process", rates["queue"], "tokens/s", rates["direct"], at_least=0.92)
        times = compare(rivals, "first_token_ms_p50", 1, 21, 2, rounds=5)
        yield Figure("time added to the first token", times["queue"] - times["direct"], "ms", at_most=10)
    for fsync in ("always", "everysec"):
        with default_stack(fsync) as stack:
            api = stack.api()
            stack.worker(engine_option={"step_seconds": 0})
            time = run_load(api.port, "scripted", "chat", 1, 201, 1, 2)["first_token_ms_p50"]
            yield Figure(f"first token of an engine that takes no time, appendfsync {fsync}", time, "ms")
