"""From one line of a batch's file to a job."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import orjson
from pydantic import Field

from tokenspool_api.callers import Caller
from tokenspool_api.dialects.body import Body
from tokenspool_api.dialects.choice import BODY_BY_ROUTE
from tokenspool_api.json_bodies import parse_json, validate
from tokenspool_api.services import Services
from tokenspool_shared.errors import Problem, Refusal
from tokenspool_shared.store.batches.records import BatchRecord
from tokenspool_shared.store.database import StoreUnavailable
from tokenspool_shared.store.jobs.records import Submission

# Two spellings of one limit, so a line that gives either overrides a default of the other.
_TOKEN_LIMITS = {"max_tokens", "max_completion_tokens"}


class Line(Body):
    custom_id: str = Field(min_length=1, max_length=512)
    method: str = "POST"
    url: str | None = None
    body: dict[str, Any]


def _route(url: str) -> str:
    return url.strip().strip("/").removeprefix("v1/")


def _not_json(text: bytes) -> Refusal:
    try:
        orjson.loads(text.decode())
    except UnicodeDecodeError:
        return Refusal("invalid_encoding", "The line is not valid UTF-8. Save the file as UTF-8.")
    except orjson.JSONDecodeError as error:
        fault = f"is not valid JSON: {error.msg}, at column {error.colno}"
    else:
        fault = "is not a JSON object"
    advice = "Write one JSON object a line" + (", with no array around them." if text.startswith(b"[") else ".")
    return Refusal("invalid_json_line", f"The line {fault}. {advice}")


def _located(problem: Problem, defaults: Mapping[str, Any]) -> Refusal:
    """Say whether the field is the line's own or one of the defaults."""
    if not problem.param:
        return Refusal.of(problem)
    is_default = re.split(r"[.\[]", problem.param)[0] in defaults
    message = problem.message if problem.param in problem.message else f"{problem.param}: {problem.message}"
    message += " The value comes from the batch's defaults." if is_default else ""
    param = f"{'defaults' if is_default else 'body'}.{problem.param}"
    return Refusal(problem.code, message, param=param, status=problem.status)


class LineTranslator:
    def __init__(self, services: Services, batch: BatchRecord, defaults: Mapping[str, Any]) -> None:
        self._services = services
        self._batch = batch
        self._caller = Caller(batch.owner)
        self._defaults = {name: value for name, value in defaults.items() if value is not None}
        self.defaults_bytes = len(orjson.dumps(self._defaults))
        # The model of lines that name none is chosen once, so that a model added later changes nothing.
        self.implied_model = batch.implied_model

    def parse(self, text: bytes) -> Line:
        try:
            return validate(Line, parse_json(text, self._services.settings.max_json_depth + 1))
        except Refusal as refusal:
            raise _not_json(text) if refusal.problem.code == "invalid_json" else refusal from None

    async def submission(self, line: Line) -> Submission:
        endpoint = self._batch.endpoint
        if line.method.strip().upper() != "POST":
            raise Refusal("invalid_method", f"method is {line.method[:20]!r}, and it must be 'POST'.", param="method")
        if line.url is not None and _route(line.url) != _route(endpoint):
            message = f"url is {line.url[:100]!r}, but the batch's endpoint is {endpoint!r}. A batch has one endpoint."
            raise Refusal("mismatched_endpoint", message, param="url")
        own = {name: value for name, value in line.body.items() if value is not None}
        overridden = own.keys() | (_TOKEN_LIMITS if own.keys() & _TOKEN_LIMITS else set())
        defaults = {name: value for name, value in self._defaults.items() if name not in overridden}
        try:
            submission = await self._prepare(defaults | own)
        except StoreUnavailable:
            raise
        except Refusal as refusal:
            raise _located(refusal.problem, defaults) from None
        # The job must outlast any wait for a driver to collect it.
        return replace(submission, batch=self._batch.id, ttl=self._batch.window_s + self._batch.ttl)

    async def _prepare(self, fields: dict[str, Any]) -> Submission:
        if "webhook" in fields:
            raise Refusal("invalid_value", "webhook belongs on the batch, not on its lines.", param="webhook")
        named = fields.get("model", "") != ""
        forced = {"priority": "batch"} if named else {"priority": "batch", "model": self.implied_model}
        body = validate(BODY_BY_ROUTE[self._batch.endpoint], fields | forced)
        body = await body.resolved(self._services.jobs, self._batch.owner)
        submission = await self._services.intake.prepare(body, self._caller)
        if not named:
            self.implied_model = submission.model
        return submission
