"""Tokenspool as `tokenspool up` would run it, and traffic for any OpenAI-compatible server."""

import asyncio
import io
import tempfile
from contextlib import contextmanager, redirect_stdout
from pathlib import Path

import psutil

from bench import traffic
from bench.figures import GPU, RESULTS
from tests.support.stack import Stack
from tokenspool.local.private_redis import default_fsync

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LARGE = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
MB = 10**6


@contextmanager
def default_stack(fsync=None):
    with tempfile.TemporaryDirectory(dir=RESULTS) as name:
        fsync = fsync or default_fsync(Path(name), model_on_cpu=not GPU)
        stack = Stack(Path(name), "--appendfsync", fsync)
        try:
            yield stack
        finally:
            with redirect_stdout(io.StringIO()):
                stack.__exit__()


def run_traffic(port, model, workload, clients, requests, seed, max_tokens=64):
    options = {"model": model, "workload": workload, "clients": clients, "requests": requests, "seed": seed}
    words = [f"--{name}={value}" for name, value in (options | {"max-tokens": max_tokens}).items()]
    return asyncio.run(traffic.run(traffic.parse_arguments([str(port), *words])))


def throughput(port, model, workload, clients, requests):
    """A variant for `alternate`. Each workload and client count has prompts of its own."""
    return lambda number: run_traffic(port, model, workload, clients, requests, 100 * clients + number)["tokens_per_s"]


def cpu_seconds(process):
    times = psutil.Process(process.pid).cpu_times()
    return times.user + times.system


def resident_mb(process):
    return psutil.Process(process.pid).memory_info().rss / MB


def peak_mb(process):
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024 / MB
