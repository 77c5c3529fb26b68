"""A long queue, made through the store because that is quicker than HTTP."""

from tokenspool_shared.requests import GenerateRequest, Sampling
from tokenspool_shared.settings.store import StoreSettings
from tokenspool_shared.store.database import AsyncDatabase
from tokenspool_shared.store.jobs.records import Envelope, Submission
from tokenspool_shared.store.jobs.store import Admission, JobStore


async def queue_batch_jobs(redis_url, count):
    """Scripted `batch` jobs that each run for many minutes."""
    database = AsyncDatabase(StoreSettings(redis_url=redis_url, redis_timeout=60))
    jobs, admission = JobStore(database), Admission(max_queued=count, max_fill=1)
    request = GenerateRequest(prompts=["[pace:0.1]"], seed=1, sampling=Sampling(max_tokens=8000))
    envelope = Envelope(dialect="completion")
    for _ in range(count):
        result, _ = await jobs.submit(Submission("scripted", "default", request, envelope, 3600, "batch"), admission)
        assert result == "created"
    await database.close()
