"""A completion, whole and streamed."""

from collections import defaultdict

import orjson

from tokenspool_api.dialects.completions import PromptBody
from tokenspool_api.dialects.prompts import as_list
from tokenspool_api.dialects.replies import ChunkStream, Json, accounts, choices_of, finish_reason, heading, logprobs_of
from tokenspool_api.sse import frame
from tokenspool_shared.store.jobs.records import JobRecord

_PLAIN_CHUNK = b'%b%d,"text":%b,"logprobs":null,"finish_reason":null}]}'


class _Scores:
    """One choice's log-probabilities as parallel lists, piece by piece.

    With `echo`, special tokens stay: evaluation harnesses find their tokens by counting from both ends.
    """

    def __init__(self, echo: bool) -> None:
        self._echo = echo
        self._offset = 0
        self._characters = 0

    def spell(self, text: str, tokens: list[Json]) -> Json:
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
            "top_logprobs": [_rivals(token) if "logprob" in token else None for token in tokens],
            "text_offset": offsets,
        }


def _rivals(token: Json) -> dict[str, float]:
    """The token itself is always among them. Of two that are spelt alike, the likelier stays."""
    rivals: dict[str, float] = {}
    for rival in (*token["top_logprobs"], token):
        rivals.setdefault(rival["token"], rival["logprob"])
    return rivals


def render(record: JobRecord) -> Json:
    echo = "echo" in record.envelope.options
    choices = [
        {
            "index": choice.index,
            "text": choice.text,
            "logprobs": None if choice.logprobs is None else _Scores(echo).spell(choice.text, logprobs_of(choice)),
            "finish_reason": finish_reason(choice.finish_reason),
        }
        for choice in choices_of(record)
    ]
    return heading(record, "text_completion") | {"choices": choices} | accounts(record)


class CompletionStream(ChunkStream):
    def __init__(self, body: PromptBody, record: JobRecord) -> None:
        super().__init__(record, "text_completion", len(as_list(body.prompt, "prompt")) * body.n, body.stream_options)
        self._scores: dict[int, _Scores] = defaultdict(lambda: _Scores(body.echo))

    def _gain(self, event: Json) -> bytes:
        index, text = event["index"], event["text"]
        if "logprobs" not in event:
            return frame(_PLAIN_CHUNK % (self._start, index, orjson.dumps(text))) if text else b""
        logprobs = self._scores[index].spell(text, event["logprobs"])
        return self._chunk(index, {"text": text, "logprobs": logprobs}) if text or logprobs["tokens"] else b""

    def _ending(self, reason: str) -> Json:
        return {"text": "", "finish_reason": finish_reason(reason)}
