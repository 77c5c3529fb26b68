"""The worker process: its threads, its signals, and the watch on its engine."""

import faulthandler
import logging
import os
import queue
import signal
import sys
import threading
from collections.abc import Callable
from typing import NoReturn

from tokenspool_shared.errors import StartError
from tokenspool_shared.logs import configure_logging
from tokenspool_shared.settings.worker import WorkerSettings
from tokenspool_shared.store.connection import wait_for_redis
from tokenspool_worker.runtime.health import serve_health
from tokenspool_worker.runtime.worker import Worker

logger = logging.getLogger(__name__)

_STOPPED, _CRASHED, _CANNOT_START = 0, 1, 2


def run_worker(settings: WorkerSettings) -> NoReturn:
    if not settings.model:
        raise StartError("A worker needs a model. Give --model, or set TOKENSPOOL_MODEL.")
    configure_logging(settings)
    exits: queue.SimpleQueue[int] = queue.SimpleQueue()
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: exits.put(_STOPPED))

    def spawn(name: str, duty: Callable[[], None]) -> None:
        threading.Thread(target=_guarded, args=(duty, exits.put), name=name, daemon=True).start()

    def start() -> None:
        wait_for_redis(settings)
        worker.run()

    worker = Worker(settings, spawn)
    port = serve_health(settings.health_host, settings.health_port, worker.is_ready)
    logger.info("Probes are served on port %d", port)
    spawn("worker", start)
    status = _watch(worker, settings, exits)
    faulthandler.dump_traceback_later(settings.grace_period, exit=True)
    leaving = threading.Thread(target=lambda: worker.leave(crashed=status == _CRASHED), name="leave", daemon=True)
    leaving.start()
    # A call to a silent Redis may outlast the grace period. The leases then run out by themselves.
    leaving.join(settings.grace_period * 0.9)
    logging.shutdown()
    # A hung engine or a load in progress cannot be joined, and every job has been handed back.
    os._exit(status)


def _guarded(duty: Callable[[], None], exit_with: Callable[[int], None]) -> None:
    try:
        duty()
    except StartError as error:
        print(f"tokenspool: {error}", file=sys.stderr, flush=True)
        exit_with(_CANNOT_START)
    except BaseException:
        logger.exception("The %s thread failed, so the worker gives up its jobs", threading.current_thread().name)
        exit_with(_CRASHED)


def _watch(worker: Worker, settings: WorkerSettings, exits: queue.SimpleQueue[int]) -> int:
    while True:
        try:
            return exits.get(timeout=0.25)
        except queue.Empty:
            stalled = worker.stalled_for()
        if stalled is None:
            faulthandler.cancel_dump_traceback_later()
        elif stalled > settings.stall_timeout:
            logger.error("The engine has made no progress for %.0f s, so the worker gives up its jobs", stalled)
            return _CRASHED
        else:
            # An engine that hangs while holding the GIL stops this loop too; this timer needs no GIL.
            faulthandler.dump_traceback_later(settings.stall_timeout + settings.grace_period, exit=True)
