"""A response is a job under another id."""

from tokenspool_shared.errors import Refusal
from tokenspool_shared.store.jobs.records import JobRecord
from tokenspool_shared.store.jobs.store import JobStore

DIALECT = "response"


def id_of(record: JobRecord, prefix: str = "resp") -> str:
    """Some clients know a response or an item by its prefix."""
    return f"{prefix}_{record.id.removeprefix('job_')}"


def response_not_found(response_id: str, param: str | None = None) -> Refusal:
    message = f"There is no stored response for {response_id[:80]!r}. It may have expired or been deleted."
    return Refusal("response_not_found", message, param=param, status=404)


async def read_response(jobs: JobStore, some_id: str, owner: str | None, param: str | None = None) -> JobRecord:
    """By the id of the response, of its job or of one of its items."""
    record = await jobs.read(f"job_{some_id.partition('_')[2].partition('_')[0][:80]}", owner)
    if record is None or record.deleted or record.envelope.dialect != DIALECT:
        raise response_not_found(some_id, param)
    if not (record.envelope.options["store"] or record.envelope.options["background"]):
        raise response_not_found(some_id, param)
    return record
