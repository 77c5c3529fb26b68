"""A job as a response, in whatever state it is."""

import orjson

from tokenspool_api.dialects.replies import Json, cached_tokens, choices_of
from tokenspool_api.dialects.responses.outputs import OutputItems
from tokenspool_api.dialects.responses.stored import id_of
from tokenspool_shared.errors import Problem
from tokenspool_shared.outputs import Choice, Generated
from tokenspool_shared.store.jobs.records import JobRecord
from tokenspool_shared.store.jobs.store import JobStore

_STATUSES = {"running": "in_progress", "expired": "failed"}


def _choice(record: JobRecord) -> Choice | None:
    return record.output.choices[0] if isinstance(record.output, Generated) else None


def status_of(record: JobRecord) -> str:
    choice = _choice(record)
    return "incomplete" if choice and choice.finish_reason == "length" else _STATUSES.get(record.status, record.status)


def _completed_output(record: JobRecord) -> list[Json]:
    items = OutputItems(record)
    items.take_whole(choices_of(record)[0])
    return items.finish(status_of(record))


async def read_output(jobs: JobStore, record: JobRecord) -> list[Json]:
    """Until a job completes, only its log has its reasoning and its calls."""
    if _choice(record):
        return _completed_output(record)
    items, seq = OutputItems(record), 0
    while seq < record.last_event_id and (page := await jobs.read_log(record.id, seq + 1)) and page.entries:
        for entry in page.entries:
            if entry.type == "token" and entry.seq <= record.last_event_id:
                items.take(orjson.loads(entry.data))
        seq = page.entries[-1].seq
    if not items.items:
        # A batch's line keeps no log.
        items.take({"text": record.text})
    return items.finish("incomplete" if record.finished else "in_progress")


def error_of(problem: Problem) -> Json:
    """OpenAI's list of codes is closed, so ours goes into the message."""
    code = "invalid_prompt" if problem.status == 400 else "server_error"
    return {"code": code, "message": f"{problem.message} ({problem.code})"}


def outline(record: JobRecord, status: str) -> Json:
    """The response before it has any output."""
    return record.envelope.options | {
        "id": id_of(record),
        "object": "response",
        "created_at": int(record.created_at),
        "model": record.model,
        "status": status,
        "metadata": record.envelope.metadata,
        "output": [],
        "error": None,
        "incomplete_details": {"reason": "max_output_tokens"} if status == "incomplete" else None,
        "usage": None,
    }


def render(record: JobRecord, output: list[Json] | None = None) -> Json:
    """Only a job that has completed may come without its `output`."""
    status, choice = status_of(record), _choice(record)
    response = outline(record, status) | {
        "output": _completed_output(record) if output is None else output,
        "timings": record.timings.model_dump(),
    }
    if status == "failed" and record.error:
        response["error"] = error_of(record.error)
    if status == "completed" and record.finished_at:
        response["completed_at"] = int(record.finished_at)
    if record.finished:
        response["usage"] = {
            "input_tokens": record.usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": cached_tokens(record), "cache_write_tokens": 0},
            "output_tokens": record.usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": choice.reasoning_tokens if choice else 0},
            "total_tokens": record.usage.total_tokens,
        }
    return response
