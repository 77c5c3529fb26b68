import asyncio

import pytest

from tokenspool_api.jobs.housekeeping import Housekeeping


@pytest.mark.parametrize("ending", [RuntimeError, asyncio.CancelledError])
async def test_a_duty_that_ends_is_logged_and_started_again_until_the_stop(caplog, ending):
    starts = asyncio.Queue()

    async def duty():
        starts.put_nowait(None)
        if not caplog.records:
            raise ending
        await asyncio.Future()

    housekeeping = Housekeeping()
    housekeeping.keep("fragile", duty)
    for _ in range(2):
        await asyncio.wait_for(starts.get(), 30)
    await housekeeping.stop()
    assert caplog.messages == ["The duty 'fragile' ended"]
