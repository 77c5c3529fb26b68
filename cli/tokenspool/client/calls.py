"""The client's calls, written once and without I/O.

A call is a generator. It yields a request, and is sent the response or the error; or it yields seconds to sleep.
"""

import json
import math
import re
import time
import uuid
from collections.abc import Generator, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import httpx

from tokenspool.client.backoff import Backoff
from tokenspool.client.errors import ApiError
from tokenspool_shared.jobs import Job
from tokenspool_shared.workers import WorkerReport

T = TypeVar("T")
Outcome = httpx.Response | httpx.RequestError | None
Call = Generator[httpx.Request | float, Outcome, T]

_LONGEST_POLL_S = 20


def job_path(job: Job | str) -> str:
    job_id = job if isinstance(job, str) else job.id
    if not re.fullmatch(r"[\w-]+", job_id, re.ASCII):
        raise ValueError(f"{job_id[:80]!r} is not a job's id.")
    return f"/v1/jobs/{job_id}"


@dataclass(frozen=True)
class Calls:
    """`http` only builds requests here."""

    http: httpx.Client | httpx.AsyncClient
    retry_for: float

    def request(self, method: str, path: str, retry_for: float | None = None, **options: Any) -> Call[httpx.Response]:
        backoff = Backoff(self.http.base_url, self.retry_for if retry_for is None else retry_for)
        while True:
            outcome = yield self.http.build_request(method, path, **options)
            assert outcome is not None
            if isinstance(outcome, httpx.Response) and outcome.is_success:
                return outcome
            yield backoff.pause_after(outcome)

    def submit(self, body: Mapping[str, Any], idempotency_key: str | None) -> Call[Job]:
        # Every try carries one key, so a try whose answer was lost makes no second job.
        key = idempotency_key or uuid.uuid4().hex
        if not (key.isascii() and key.isprintable()) or key != key.strip():
            raise ValueError(f"The idempotency key {key!r} must be printable ASCII, with no space at its ends.")
        headers = {"Idempotency-Key": key, "Content-Type": "application/json"}
        content = json.dumps(body, allow_nan=False)
        return _job((yield from self.request("POST", "/v1/jobs", content=content, headers=headers)))

    def get(self, job: Job | str) -> Call[Job]:
        return _job((yield from self.request("GET", job_path(job))))

    def wait(self, job: Job | str, timeout: float | None) -> Call[Job]:
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        while True:
            began = time.monotonic()
            poll_s = int(max(0, min(deadline - began, _LONGEST_POLL_S)))
            response = yield from self.request(
                "GET",
                job_path(job),
                retry_for=min(self.retry_for, deadline - began),
                headers={"Prefer": f"wait={poll_s}"} if poll_s else {},
                timeout=poll_s + (self.http.timeout.read or 0),
            )
            if (latest := _job(response)).finished:
                return latest
            if time.monotonic() >= deadline:
                raise TimeoutError(f"Job {latest.id} is still {latest.status} after {timeout} s. It goes on.")
            # An API that is shutting down answers at once, and must not be asked in a tight loop.
            yield max(0.0, began + 0.1 - time.monotonic())

    def cancel(self, job: Job | str, retry_for: float | None = None) -> Call[Job]:
        return _job((yield from self.request("POST", f"{job_path(job)}/cancel", retry_for)))

    def delete(self, job: Job | str) -> Call[None]:
        try:
            yield from self.request("DELETE", job_path(job))
        except ApiError as error:
            # An earlier try may have erased it.
            if error.status != httpx.codes.NOT_FOUND or error.code is None:
                raise

    def models(self) -> Call[list[dict[str, Any]]]:
        return _listing((yield from self.request("GET", "/v1/models")))

    def workers(self) -> Call[list[WorkerReport]]:
        reports = _listing((yield from self.request("GET", "/v1/workers")))
        return [WorkerReport.model_validate(report) for report in reports]


def _job(response: httpx.Response) -> Job:
    try:
        return Job.model_validate_json(response.content)
    except ValueError:
        raise ApiError.of(response) from None


def _listing(response: httpx.Response) -> list[dict[str, Any]]:
    try:
        return list(response.json()["data"])
    except (ValueError, LookupError, TypeError):
        raise ApiError.of(response) from None
