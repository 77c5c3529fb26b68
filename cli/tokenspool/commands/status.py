"""`tokenspool status`: models, queues and workers."""

import argparse

from tokenspool.connect import add_client_flags, connected
from tokenspool.terminal import print_json, print_table
from tokenspool_shared.workers import WorkerReport


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_client_flags(parser)


def run(args: argparse.Namespace) -> int:
    with connected(args) as client:
        models, workers = client.models(), client.workers()
    if args.json:
        print_json({"models": models, "workers": [worker.model_dump(mode="json") for worker in workers]})
        return 0
    model_rows = [[model.get(key) for key in ("id", "kind", "workers", "queued", "running")] for model in models]
    print_table(("Model", "Kind", "Workers", "Queued", "Running"), model_rows)
    print()
    worker_rows = [_worker_row(worker) for worker in sorted(workers, key=lambda worker: worker.name)]
    print_table(("Worker", "Model", "Engine", "State", "Slots", "Cache", "Device"), worker_rows)
    return 0


def _worker_row(worker: WorkerReport) -> list[object]:
    device = ", ".join(gpu.name for gpu in worker.gpus) or (worker.details and worker.details.device)
    slots, cache = f"{worker.running}/{worker.slots}", f"{worker.load.cache_use:.0%}"
    return [worker.name, worker.model, worker.engine, worker.state, slots, cache, device]
