"""Whether a long queue slows anything down, and what a queued job costs Redis."""

import asyncio
import json
import statistics
import time
from contextlib import ExitStack
from functools import partial

from bench.figures import Figure, alternate
from bench.servers import default_stack
from bench.service import JOB, submit_many

SHORT, LONG = 1000, 100_000


def _median_ms(call):
    def once():
        start = time.perf_counter()
        call()
        return 1000 * (time.perf_counter() - start)

    return statistics.median(once() for _ in range(200))


def _submit_ms(api, _):
    jobs = []
    result = _median_ms(lambda: jobs.append(api.submit(**JOB)))
    for job in jobs:
        api.http.delete(f"/v1/jobs/{job['id']}")
    return result


def _status_ms(api, _):
    job = api.submit(**JOB)
    return _median_ms(partial(api.get, job))


def figures():
    with ExitStack() as stacks:
        apis = {}
        for depth in (SHORT, LONG):
            stack = stacks.enter_context(default_stack())
            apis[depth] = stack.api(models="idle", max_queued_jobs=2 * LONG)
            empty = stack.redis.client.info("memory")["used_memory"]
            asyncio.run(submit_many(apis[depth], depth))
        memory = stack.redis.client.info("memory")
        used = memory["used_memory"] - memory["mem_not_counted_for_evict"] - empty
        yield Figure(
            "Redis memory for a queued job, beyond its request",
            used / LONG - len(json.dumps(JOB)),
            "bytes",
            at_most=2048,
        )
        for name, measure in (("submit", _submit_ms), ("status", _status_ms)):
            times = alternate({depth: partial(measure, api) for depth, api in apis.items()}, rounds=5)
            yield Figure(f"{name} with {LONG} queued / with {SHORT}", times[LONG], "ms", times[SHORT], at_most=1.25)
