"""The slow work for one job, which is done away from the running batch."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager

from tokenspool_shared.errors import Problem, Refusal
from tokenspool_worker.runtime.attempts import Attempt
from tokenspool_worker.runtime.writer import Writer

logger = logging.getLogger(__name__)


@contextmanager
def preparing(attempt: Attempt, writer: Writer) -> Iterator[None]:
    """Whatever is wrong with one job fails that job alone."""
    attempt.preparing_since.append(since := time.monotonic())
    try:
        yield
    except Refusal as refusal:
        writer.end(attempt, refusal.problem)
    except Exception as error:
        logger.exception("Could not prepare a job", extra={"job_id": attempt.claim.job_id})
        message = f"The worker could not prepare the job: {type(error).__name__}. Its log has more."
        writer.end(attempt, Problem(code="internal_error", message=message, status=500))
    finally:
        attempt.preparing_since.remove(since)
