"""The Celery worker: it takes this process's messages and gives each a thread that lives as long as the attempt."""

import logging
from collections.abc import Callable
from typing import Any

from celery.exceptions import Ignore
from celery.worker import WorkController
from celery.worker.consumer import Consumer
from kombu import Queue

from tokenspool_shared.settings.worker import WorkerSettings
from tokenspool_shared.store.jobs.claims import TASK_NAME, queue_name
from tokenspool_worker.runtime.celery_app import create_app

# The store counts the slots. Threads are made only as needed, so this just has to exceed any slot count.
_THREADS = 2048


class JobFailed(Exception):
    """Carries only the error's code, which holds nothing of the request."""


class PromptConsumer(Consumer):
    def ensure_connected(self, conn: Any) -> Any:
        """Celery's own back-off grows to 30 s, and jobs would wait that long after an outage."""
        return conn.ensure_connection(interval_start=0.1, interval_step=0.1, interval_max=0.5)


def consume(settings: WorkerSettings, worker_id: str, run_job: Callable[[str], tuple[str, str | None]]) -> None:
    """Serve messages for ever. `run_job` gives the job's status when the attempt is over, and its error's code."""
    app = create_app(settings)
    app.conf.task_queues = [Queue(queue_name(worker_id), no_declare=True)]
    app.conf.task_default_queue = queue_name(worker_id)
    app.conf.worker_consumer = PromptConsumer

    @app.task(name=TASK_NAME, bind=True, throws=(JobFailed,))
    def job(task: Any) -> str:
        status, code = run_job(task.request.id)
        if status == "completed":
            return status
        if status == "failed" and code:
            raise JobFailed(code)
        # The job was cancelled, or is another attempt's.
        raise Ignore

    # Every lost connection comes with a long traceback; the heartbeat reports an outage once.
    logging.getLogger("celery.worker.consumer.consumer").setLevel(logging.ERROR)
    app.set_default()
    app.finalize()
    controller: Any = WorkController(
        app=app,
        hostname=f"tokenspool@{settings.name}",
        pool_cls="threads",
        concurrency=_THREADS,
        without_gossip=True,
        without_mingle=True,
    )
    controller.start()
    raise RuntimeError("Celery stopped, so no job could reach this worker")
