"""Errors that are meant for a person to read."""

from tokenspool_shared.frozen import Frozen


class Problem(Frozen):
    """Why a request or a job failed. `status` is the HTTP status that a synchronous route answers with."""

    code: str
    message: str
    param: str | None = None
    status: int = 400


class Refusal(Exception):
    """A request or a job cannot be served. The message says what was wrong and what to do."""

    def __init__(
        self, code: str, message: str, *, param: str | None = None, status: int = 400, retry_after: int | None = None
    ) -> None:
        super().__init__(message)
        self.problem = Problem(code=code, message=message, param=param, status=status)
        self.retry_after = retry_after

    @classmethod
    def of(cls, problem: Problem) -> "Refusal":
        return cls(problem.code, problem.message, param=problem.param, status=problem.status)


class StartError(Exception):
    """A process or a model cannot start. It is shown without a traceback, so the message gives the cause and mend."""
