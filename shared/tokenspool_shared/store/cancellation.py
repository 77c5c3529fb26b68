"""A guard against lost cancellations."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def cancellable() -> Iterator[None]:
    """Raise a cancellation that arrived within the block and was swallowed there.

    redis-py sends through `asyncio.wait_for`, which on Python 3.11 drops a cancellation that comes just as the send
    ends. A client's job would then outlive it, and a stopping process would wait for ever for its duties.
    """
    task = asyncio.current_task()
    assert task is not None
    before = task.cancelling()
    try:
        yield
    finally:
        if task.cancelling() > before:
            raise asyncio.CancelledError
