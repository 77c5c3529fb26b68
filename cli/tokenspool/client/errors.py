"""What the client raises."""

import math
import time
from contextlib import suppress
from email.utils import parsedate_to_datetime

import httpx

from tokenspool_shared.jobs import Job


class TokenspoolError(Exception):
    """The base of the client's errors."""


class Unreachable(TokenspoolError):
    """The API did not answer within `retry_for` seconds."""


class ApiError(TokenspoolError):
    """The API refused a request, or ended a stream with an error."""

    def __init__(
        self,
        message: str,
        status: int | None = None,
        code: str | None = None,
        param: str | None = None,
        retry_after: float | None = None,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.param = param
        self.retry_after = retry_after

    @classmethod
    def of(cls, response: httpx.Response) -> "ApiError":
        status, retry_after = response.status_code, _retry_after(response.headers.get("Retry-After", ""))
        try:
            error = response.json()["error"]
            return cls(error["message"], status, error.get("code"), error.get("param"), retry_after)
        except (ValueError, LookupError, TypeError):
            message = (
                f"{response.url.netloc.decode()} answered {status} {response.reason_phrase}, not as Tokenspool does."
            )
            return cls(f"{message} Check the URL.", status, retry_after=retry_after)


class JobFailed(TokenspoolError):
    """A job ended as `failed`, `cancelled` or `expired`, so its text is not a whole answer."""

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self.job = job

    def __str__(self) -> str:
        ending = "was cancelled" if self.job.status == "cancelled" else self.job.status
        return f"Job {self.job.id} {ending}" + (f": {self.job.error.message}" if self.job.error else ".")


def _retry_after(header: str) -> float | None:
    with suppress(ValueError):
        return max(0, float(header)) if math.isfinite(float(header)) else None
    with suppress(ValueError):
        return max(0, parsedate_to_datetime(header).timestamp() - time.time())
    return None
