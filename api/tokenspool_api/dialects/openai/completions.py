"""OpenAI's completions: the body, the reply whole and streamed, and the route."""

from collections import defaultdict
from functools import partial
from typing import Annotated, Any, cast

import orjson
from fastapi import APIRouter, Request, Response
from pydantic import Field

from tokenspool_api.dialects.openai.chunks import ChunkStream, finish_reason
from tokenspool_api.dialects.replies import choices_of, heading, logprobs_of, usage_and_timings
from tokenspool_api.dialects.sampling import (
    REFUSED_IN_SAMPLING,
    Alternatives,
    SamplingBody,
    TokenLimitOrZero,
    token_limit_names,
)
from tokenspool_api.http.bodies import Items, Unsupported, check_limit
from tokenspool_api.http.openapi import documented_body
from tokenspool_api.http.sse import COMMENT, frame
from tokenspool_api.jobs.dialect import Dialect, Json
from tokenspool_api.jobs.runner import JobRunner
from tokenspool_shared.errors import Refusal
from tokenspool_shared.requests import GenerateRequest, Prompt
from tokenspool_shared.settings.limits import LimitSettings
from tokenspool_shared.store.jobs.records import JobRecord

TokenIds = Items[Annotated[int, Field(ge=0, lt=2**31)]]
# One or many prompts, as text or as token ids.
Prompts = str | Items[str] | TokenIds | Items[TokenIds]

_REFUSED: Unsupported = {
    **REFUSED_IN_SAMPLING,
    "add_special_tokens": (True,),
    "tools": ([],),
    "tool_choice": ("none", "auto"),
}
_MAX_TOKENS = token_limit_names("max_tokens")
_TEXT_CHUNK = b'%b%d,"text":%b,"logprobs":null,"finish_reason":null}]}'
_EXAMPLES = {"prompt": {"prompt": "Once upon a time", "max_tokens": 50}}


def as_list(given: Prompts, param: str) -> list[Prompt]:
    if isinstance(given, str):
        return [given]
    if not given or [] in given:
        raise Refusal("invalid_value", f"`{param}` has an empty list. Send text or token ids.", param=param)
    return cast("list[Prompt]", [given] if isinstance(given[0], int) else given)


class PromptBody(SamplingBody):
    """A job with a prompt and no chat template, which runs to its end unless `max_tokens` says otherwise."""

    dialect = "completion"
    refused = _REFUSED

    prompt: Prompts
    suffix: str | None = Field(None, description="Text that follows the answer, for a model with infill tokens.")
    max_tokens: TokenLimitOrZero | None = Field(None, validation_alias=_MAX_TOKENS)
    echo: bool = False
    logprobs: Alternatives | None = Field(None, description="How many alternatives go with each token.")

    async def to_request(self, limits: LimitSettings) -> GenerateRequest:
        if self.max_tokens == 0 and not self.echo:
            raise Refusal("invalid_value", "`max_tokens` may be 0 only with `echo`.", param="max_tokens")
        prompts = as_list(self.prompt, "prompt")
        request = await self.generation(
            limits, self.max_tokens, prompts=prompts, suffix=self.suffix, echo=self.echo, logprobs=self.logprobs
        )
        check_limit("prompt", len(prompts) * (self.best_of or self.n), limits.max_inputs, "sequences")
        return request

    def options(self) -> dict[str, Any]:
        return {"echo": True} if self.echo else {}


class CompletionBody(PromptBody):
    """As at OpenAI, a completion is 16 tokens long by default."""

    max_tokens: TokenLimitOrZero = Field(16, validation_alias=_MAX_TOKENS)


class _Scores:
    """One choice's log-probabilities as parallel lists, piece by piece.

    With `echo`, special tokens stay: evaluation harnesses find their tokens by counting from both ends.
    """

    def __init__(self, echo: bool) -> None:
        self._echo = echo
        self._offset = 0
        self._characters = 0

    def render(self, text: str, tokens: list[Json]) -> Json:
        tokens = tokens if self._echo else [token for token in tokens if not token["special"]]
        offsets = []
        for token in tokens:
            offsets.append(self._offset)
            if not token["special"] or text.startswith(token["token"], self._offset - self._characters):
                # Every character has exactly one byte that is not 10xxxxxx.
                self._offset += sum(byte >> 6 != 2 for byte in token["bytes"])
        self._characters += len(text)
        return {
            "tokens": [token["token"] for token in tokens],
            "token_logprobs": [token.get("logprob") for token in tokens],
            "top_logprobs": [_alternatives(token) if "logprob" in token else None for token in tokens],
            "text_offset": offsets,
        }


def _alternatives(token: Json) -> dict[str, float]:
    """The token itself is always among them. Of two that have the same text, the likelier stays."""
    alternatives: dict[str, float] = {}
    for each in (*token["top_logprobs"], token):
        alternatives.setdefault(each["token"], each["logprob"])
    return alternatives


def render(record: JobRecord) -> Json:
    echo = "echo" in record.envelope.options
    choices = [
        {
            "index": choice.index,
            "text": choice.text,
            "logprobs": None if choice.logprobs is None else _Scores(echo).render(choice.text, logprobs_of(choice)),
            "finish_reason": finish_reason(choice.finish_reason),
        }
        for choice in choices_of(record)
    ]
    return heading(record, "text_completion") | {"choices": choices} | usage_and_timings(record)


class CompletionStream(ChunkStream):
    def __init__(self, body: PromptBody, record: JobRecord) -> None:
        super().__init__(record, "text_completion", len(as_list(body.prompt, "prompt")) * body.n, body.stream_options)
        self._scores: dict[int, _Scores] = defaultdict(lambda: _Scores(body.echo))

    def keep_alive(self) -> bytes:
        """A comment, since load tools take even an empty chunk for the first token."""
        return COMMENT

    def _gain(self, event: Json) -> bytes:
        index, text = event["index"], event["text"]
        if "logprobs" not in event:
            return frame(_TEXT_CHUNK % (self._start, index, orjson.dumps(text))) if text else b""
        logprobs = self._scores[index].render(text, event["logprobs"])
        return self._chunk(index, {"text": text, "logprobs": logprobs}) if text or logprobs["tokens"] else b""

    def _ending(self, reason: str) -> Json:
        return {"text": "", "finish_reason": finish_reason(reason)}


def _router(runner: JobRunner) -> APIRouter:
    router = APIRouter(tags=["OpenAI"])

    @router.post("/v1/completions", openapi_extra=documented_body(CompletionBody, examples=_EXAMPLES, streams=True))
    async def create_completion(request: Request) -> Response:
        """Continue one or more prompts, or score them with `echo` and `logprobs`."""
        body = await runner.read_body(request, CompletionBody)
        if body.stream:
            return await runner.answer_streamed(request, body, partial(CompletionStream, body))
        return await runner.answer(request, body)

    return router


DIALECT = Dialect(
    PromptBody.dialect,
    render,
    _router,
    job_fields={"prompt": PromptBody},
    batch_endpoints={"/v1/completions": CompletionBody},
)
