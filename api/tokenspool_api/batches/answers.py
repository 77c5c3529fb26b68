"""The lines of a batch's output and error files."""

from typing import Any

import orjson

from tokenspool_api.dialects.results import render_result
from tokenspool_api.errors import error_json
from tokenspool_shared.errors import Problem
from tokenspool_shared.store.batches.records import Ending
from tokenspool_shared.store.jobs.records import JobRecord

_UNFINISHED: dict[Ending, dict[str, str]] = {
    "cancelled": {"code": "batch_cancelled", "message": "The batch was cancelled before this line was answered."},
    "expired": {"code": "batch_expired", "message": "The completion window ended before this line was answered."},
}
# JSON may hold these raw, but `str.splitlines` cuts lines at them.
_SEPARATORS = {chr(code).encode(): b"\\u%04x" % code for code in (0x85, 0x2028, 0x2029)}


def _line(job_id: str, custom_id: str, response: dict[str, Any] | None, error: dict[str, str] | None) -> bytes:
    answer = {
        "id": f"batch_req_{job_id.removeprefix('job_')}",
        "custom_id": custom_id,
        "response": response and {"request_id": job_id} | response,
        "error": error,
    }
    line = orjson.dumps(answer, option=orjson.OPT_APPEND_NEWLINE)
    if not line.isascii():
        for separator, escape in _SEPARATORS.items():
            line = line.replace(separator, escape)
    return line


def output_line(custom_id: str, record: JobRecord) -> bytes:
    return _line(record.id, custom_id, {"status_code": 200, "body": render_result(record)}, None)


def error_line(job_id: str, custom_id: str, problem: Problem) -> bytes:
    """Programs look for a failure in `error` or in `response`, so it is in both."""
    response = {"status_code": problem.status, "body": orjson.Fragment(error_json(problem))}
    return _line(job_id, custom_id, response, {"code": problem.code, "message": problem.message})


def unfinished_line(job_id: str, custom_id: str, ending: Ending) -> bytes:
    return _line(job_id, custom_id, None, _UNFINISHED[ending])
