"""A reply of Text Generation Inference: whole, streamed, or an error."""

import codecs

import orjson

from tokenspool_api.dialects.replies import choices_of, logprobs_of
from tokenspool_api.http.sse import COMMENT, frame
from tokenspool_api.jobs.dialect import Json
from tokenspool_shared.errors import Problem
from tokenspool_shared.frozen import Frozen
from tokenspool_shared.outputs import Choice, Generated
from tokenspool_shared.store.jobs.records import JobRecord

_REASONS = {"stop": "eos_token", "stop_string": "stop_sequence", "length": "length"}
_ERROR_TYPES = {408: "incomplete_generation", 409: "incomplete_generation", 429: "overloaded", 503: "overloaded"}


class TgiErrorReply(Frozen):
    error: str
    error_type: str
    param: str | None
    code: str


def tgi_error_json(problem: Problem) -> bytes:
    kind = _ERROR_TYPES.get(problem.status, "generation" if problem.status >= 500 else "validation")
    return orjson.dumps({"error": problem.message, "error_type": kind, "param": problem.param, "code": problem.code})


def _token(token: Json, text: str, special: bool) -> Json:
    return {"id": token["id"], "text": text, "logprob": token.get("logprob"), "special": special}


def _alternatives(token: Json) -> list[Json]:
    return [_token(each, each["token"], each["special"]) for each in token["top_logprobs"]]


def _summary(record: JobRecord, choice: Choice) -> Json:
    assert isinstance(record.output, Generated)
    seed = record.output.seed if record.envelope.options["sampled"] else None
    return {"finish_reason": _REASONS[choice.finish_reason], "generated_tokens": choice.tokens, "seed": seed}


def _details(record: JobRecord, choice: Choice) -> Json:
    """A character that spans tokens belongs to the last of them."""
    scored, decode = logprobs_of(choice), codecs.getincrementaldecoder("utf-8")("replace").decode
    tokens = [_token(token, decode(bytes(token["bytes"])), token["special"]) for token in scored]
    start = len(tokens) - choice.tokens
    details = _summary(record, choice) | {"prefill": tokens[:start], "tokens": tokens[start:]}
    alternatives = [_alternatives(token) for token in scored[start:]]
    return details | {"top_tokens": alternatives} if any(alternatives) else details


def _text(record: JobRecord, choice: Choice) -> Json:
    return {"generated_text": record.envelope.options["prefix"] + choice.text[choice.echoed :]}


def _mean_logprob(choice: Choice) -> float:
    return sum(token.logprob or 0 for token in (choice.logprobs or [])[-choice.tokens :]) / max(choice.tokens, 1)


def render(record: JobRecord) -> Json:
    best, *others = sorted(choices_of(record), key=_mean_logprob, reverse=True)
    reply = _text(record, best) | {"timings": record.timings.model_dump()}
    if record.envelope.options["details"]:
        reply["details"] = _details(record, best)
        if others:
            reply["details"]["best_of_sequences"] = [_text(record, each) | _details(record, each) for each in others]
    return reply


class TgiStream:
    """One frame a token, whose texts join to exactly the answer. The last waits for the job's end, and sums it up."""

    def __init__(self) -> None:
        self._count = 0
        self._last: Json = {}

    def opening(self) -> bytes:
        return b""

    def keep_alive(self) -> bytes:
        """A comment, since every event of this protocol is a token."""
        return COMMENT

    def token(self, event: Json) -> bytes:
        tokens, rest, frames = event["logprobs"], event["text"], []
        for place, token in enumerate(tokens, 1):
            # Text that was held back, for a stop string or a split character, goes with the event's last token.
            text = rest if place == len(tokens) else token["token"] if rest.startswith(token["token"]) else ""
            rest = rest[len(text) :]
            self._count += 1
            rendered = _token(token, text, token["special"] and not text)
            frames.append({"index": self._count, "token": rendered, "generated_text": None, "details": None})
            if token["top_logprobs"]:
                frames[-1]["top_tokens"] = _alternatives(token)
        if not tokens and (rest or "finish_reason" in event):
            # An engine may end a sequence in an update that has no token.
            rendered = _token({"id": -1, "logprob": 0.0}, rest, not rest)
            frames.append({"index": self._count + 1, "token": rendered})
        if "finish_reason" in event:
            self._last = frames.pop()
        return b"".join([frame(orjson.dumps(each)) for each in frames])

    def closing(self, record: JobRecord) -> bytes:
        [choice] = choices_of(record)
        details = _summary(record, choice) | {"input_length": record.usage.prompt_tokens}
        ending = {"details": details if record.envelope.options["details"] else None}
        return frame(
            orjson.dumps(self._last | _text(record, choice) | ending | {"timings": record.timings.model_dump()})
        )

    def failure(self, problem: Problem) -> bytes:
        return frame(tgi_error_json(problem))
