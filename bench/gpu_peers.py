"""On a GPU: our engines through the queue, against `transformers serve` and, where it is installed, `vllm serve`."""

import shutil
from contextlib import suppress

import httpx

from bench.figures import Figure, alternate
from bench.servers import LARGE, default_stack, throughput
from tests.support.processes import Process, free_port

WORK = [("chat", 1, 8), ("chat", 32, 128), ("prefix", 8, 32), ("edit", 1, 8)]
# Both servers are loaded at once so that their runs can alternate, and so each gets part of the card.
PEERS = {
    "transformers": (
        ["serve", LARGE, "--continuous-batching", "--cb-max-memory-percent", "0.4", "--dtype", "bfloat16"],
        {"kv_cache_mb": 6000},
    ),
    "vllm": (
        ["serve", LARGE, "--gpu-memory-utilization", "0.4"],
        {"engine_option": {"gpu_memory_utilization": 0.4}},
    ),
}


def _answers(port):
    with suppress(httpx.TransportError):
        return httpx.get(f"http://127.0.0.1:{port}/health", trust_env=False).is_success


def figures():
    for engine, (words, settings) in PEERS.items():
        if not shutil.which(engine):
            print(f"  {engine} is not installed, so it is left out")
            continue
        with default_stack() as stack:
            api, port = stack.api(), free_port()
            stack.worker(LARGE, engine=engine, **settings)
            command = [engine, *words, "--host", "127.0.0.1", "--port", port]
            peer = stack.adopt(Process(command, stack.folder / "peer.log", {"VLLM_NO_USAGE_STATS": "1"}))
            peer.wait_for(lambda port=port: _answers(port), f"{engine} serve answers", timeout=900)
            for work in WORK:
                rates = alternate({"ours": throughput(api.port, LARGE, *work), "peer": throughput(port, LARGE, *work)})
                yield Figure(
                    f"1.7B, {work[0]}, {work[1]} clients / {engine} serve", rates["ours"], "tokens/s", rates["peer"]
                )
