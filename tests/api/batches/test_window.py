"""What an autoscaler sees of a batch."""

import re

from tests.api.batches.batching import Batches, seeded
from tests.support.processes import wait_until


def test_a_batch_wakes_a_model_and_keeps_asking_for_more_workers_than_it_has(stack):
    api = stack.api(models="scripted")

    def active():
        return float(
            re.search(r'^tokenspool_jobs_active{model="scripted"} (.*)', api.http.get("/metrics").text, re.M)[1]
        )

    assert active() == 0
    Batches(api).create(seeded(100, "[pace:0.2]", tokens=5000))
    wait_until(lambda: active() == 16)
    for workers in (1, 2):
        stack.worker(slots=4)
        wait_until(lambda workers=workers: active() == 16 + 2 * 4 * workers)
