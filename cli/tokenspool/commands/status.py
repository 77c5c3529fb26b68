"""`tokenspool status`: models, queues and workers."""

import argparse
import sys
from collections.abc import Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text

from tokenspool.connect import add_client_flags, connected
from tokenspool.terminal import harmless, print_json
from tokenspool_shared.workers import WorkerReport

_UNWRAPPED = 1000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_client_flags(parser)


def run(args: argparse.Namespace) -> int:
    with connected(args) as client:
        models, workers = client.models(), client.workers()
    if args.json:
        print_json({"models": models, "workers": [worker.model_dump(mode="json") for worker in workers]})
        return 0
    model_rows = [[model.get(key) for key in ("id", "kind", "workers", "queued", "running")] for model in models]
    _print_table(("Model", "Kind", "Workers", "Queued", "Running"), model_rows, "No model is known.")
    print()
    worker_rows = [_worker_row(worker) for worker in sorted(workers, key=lambda worker: worker.name)]
    _print_table(("Worker", "Model", "Engine", "State", "Slots", "Cache", "Device"), worker_rows, "No worker is up.")
    return 0


def _worker_row(worker: WorkerReport) -> list[object]:
    device = ", ".join(gpu.name for gpu in worker.gpus) or (worker.details and worker.details.device)
    slots, cache = f"{worker.running}/{worker.slots}", f"{worker.load.cache_use:.0%}"
    return [worker.name, worker.model, worker.engine, worker.state, slots, cache, device]


def _print_table(headings: Sequence[str], rows: Sequence[Sequence[object]], if_empty: str) -> None:
    table = Table(box=None, pad_edge=False)
    for heading in headings:
        table.add_column(heading, overflow="fold")
    for row in rows:
        table.add_row(*(Text(harmless("-" if cell is None else str(cell))) for cell in row))
    Console(width=None if sys.stdout.isatty() else _UNWRAPPED).print(table if rows else if_empty)
