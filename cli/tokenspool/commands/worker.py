"""`tokenspool worker`: one worker."""

import argparse

from tokenspool.extras import require_extra
from tokenspool.flags import add_settings_flags, settings_from
from tokenspool_shared.errors import StartError
from tokenspool_shared.settings.worker import WorkerSettings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_settings_flags(parser, WorkerSettings)


def run(args: argparse.Namespace) -> int:
    settings = settings_from(WorkerSettings, args)
    if not settings.model:
        raise StartError("No model is set. Give --model, or set TOKENSPOOL_MODEL.")
    require_extra("worker")
    from tokenspool_worker.main import run_worker

    return run_worker(settings)
