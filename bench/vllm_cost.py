"""What the queue costs the vLLM engine. Without a GPU it runs on the tests' CPU plugin, whose speed says nothing."""

import importlib.util
import subprocess
import sys
from functools import partial

from bench.figures import Figure
from bench.queue_cost import compare, in_process
from bench.servers import SMALL, default_stack, run_traffic
from tests.support.processes import ROOT

# Two copies of the engine are loaded at once, so that their runs can alternate.
SETTINGS = {"engine": "vllm", "kv_cache_mb": 512, "context": 1024}
ENV = {"VLLM_HOST_IP": "127.0.0.1"}


def figures():
    python, settings, requests = sys.executable, SETTINGS | {"engine_option": {"gpu_memory_utilization": 0.3}}, 256
    if not importlib.util.find_spec("vllm"):
        subprocess.run(["tests/worker/engines/run.sh", "setup", "vllm"], cwd=ROOT, check=True)
        python, settings, requests = ROOT / ".venvs/vllm/bin/python", SETTINGS | {"dtype": "float32"}, 16
    with default_stack() as stack:
        api, worker = stack.api(), stack.worker(SMALL, python=python, env=ENV, wait=False, **settings)
        with in_process(python, ENV, model=SMALL, **settings) as direct:
            worker.wait_ready()
            variants = {"queue": partial(run_traffic, api.port, SMALL), "direct": direct}
            rates = compare(variants, "tokens_per_s", 16, requests, 64, rounds=7)
    yield Figure(
        "vLLM, 135M, chat, 16 clients / in-process", rates["queue"], "tokens/s", rates["direct"], at_least=0.95
    )
