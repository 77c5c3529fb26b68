"""A job's token events as a response's output items."""

from collections.abc import Callable

from tokenspool_api.dialects.replies import pieces_of, render_logprobs, whole_event
from tokenspool_api.dialects.responses.tools import calls_by_name
from tokenspool_api.dialects.tools import CustomInput
from tokenspool_api.jobs.dialect import Json
from tokenspool_shared.outputs import Choice
from tokenspool_shared.store.jobs.records import JobRecord

# Gets an event's type and fields, and must use them at once, since items go on changing.
Emit = Callable[[str, Json], None]

# For each type of item: the prefix of its id, and the name of the events that carry its text.
_KINDS = {
    "reasoning": ("rs", "response.reasoning_text"),
    "message": ("msg", "response.output_text"),
    "function_call": ("fc", "response.function_call_arguments"),
    "custom_tool_call": ("ctc", "response.custom_tool_call_input"),
}
# For each type of call: the field that holds its text.
_CALL_FIELDS = {"function_call": "arguments", "custom_tool_call": "input"}


def id_of(record: JobRecord, prefix: str = "resp") -> str:
    """A response is a job under another id. Some clients know a response or an item by its prefix."""
    return f"{prefix}_{record.id.removeprefix('job_')}"


class OutputItems:
    """Turns token events into a response's output items, and emits the stream events that describe them.

    One item is open at a time. The same token events always give the same stream events, so a reader can resume.
    """

    def __init__(self, record: JobRecord, emit: Emit = lambda kind, fields: None) -> None:
        self.items: list[Json] = []
        self._record = record
        self._emit = emit
        self._calls = calls_by_name(record.envelope.options["tools"])
        self._custom: CustomInput | None = None
        self._open: str | None = None
        self._place: Json = {}
        self._pieces: list[str] = []
        self._logprobs: list[Json] = []
        # Those of tokens that have given no text of the answer yet.
        self._early_logprobs: list[Json] = []

    def take(self, event: Json) -> None:
        if "logprobs" in event:
            self._early_logprobs += render_logprobs(event["logprobs"])
        for piece in pieces_of(event):
            if piece.call_id:
                self._begin_call(piece.call_id, piece.name)
            elif piece.kind == "reasoning" and self._open != "reasoning":
                self._begin("reasoning", {"summary": [], "content": []})
            elif piece.kind == "text" and self._open != "message":
                self._begin("message", {"role": "assistant", "content": []})
            if text := self._custom.feed(piece.text) if self._custom and piece.kind == "call" else piece.text:
                self._add(text)

    def take_whole(self, choice: Choice) -> None:
        self.take(whole_event(choice))

    def so_far(self) -> list[Json]:
        """The items as a reader of the events has them, the open one with its text up to now."""
        if self._open is None:
            return self.items
        text, field = "".join(self._pieces), _CALL_FIELDS.get(self._open)
        body: Json = {field: text} if field else {"content": [self._part(text)]}
        return [*self.items[:-1], self.items[-1] | body]

    def finish(self, status: str) -> list[Json]:
        """An answer with nothing in it is an empty message."""
        if status == "completed" and self._open in (None, "reasoning"):
            self._begin("message", {"role": "assistant", "content": []})
        self._end(status)
        return self.items

    def _begin_call(self, call_id: str, name: str) -> None:
        call = self._calls.get(name, {"type": "function_call", "name": name})
        self._begin(call["type"], call | {"call_id": call_id, _CALL_FIELDS[call["type"]]: ""})
        self._custom = CustomInput() if call["type"] == "custom_tool_call" else None

    def _begin(self, kind: str, fields: Json) -> None:
        self._end("completed")
        index = len(self.items)
        item = {"id": f"{id_of(self._record, _KINDS[kind][0])}_{index}", "type": kind, "status": "in_progress"} | fields
        self.items.append(item)
        self._open, self._pieces, self._logprobs = kind, [], []
        self._place = {"item_id": item["id"], "output_index": index}
        self._emit("response.output_item.added", {"output_index": index, "item": item})
        if kind not in _CALL_FIELDS:
            self._place["content_index"] = 0
            self._emit("response.content_part.added", self._place | {"part": self._part("")})

    def _add(self, text: str) -> None:
        assert self._open
        fields = self._place | {"delta": text}
        if self._open == "message":
            fields["logprobs"] = self._early_logprobs
            self._logprobs += self._early_logprobs
            self._early_logprobs = []
        self._pieces.append(text)
        self._emit(_KINDS[self._open][1] + ".delta", fields)

    def _part(self, text: str) -> Json:
        if self._open == "reasoning":
            return {"type": "reasoning_text", "text": text}
        return {"type": "output_text", "text": text, "annotations": [], "logprobs": self._logprobs}

    def _end(self, status: str) -> None:
        if self._open is None:
            return
        if self._custom and (rest := self._custom.finish()):
            self._add(rest)
        item, text, done = self.items[-1], "".join(self._pieces), _KINDS[self._open][1] + ".done"
        item["status"] = status
        if field := _CALL_FIELDS.get(self._open):
            item[field] = text
            self._emit(done, self._place | {"name": item["name"], field: text})
        else:
            item["content"] = [self._part(text)]
            self._emit(done, self._place | {"text": text, "logprobs": self._logprobs})
            self._emit("response.content_part.done", self._place | {"part": item["content"][0]})
        self._emit("response.output_item.done", {"output_index": len(self.items) - 1, "item": item})
        self._open = self._custom = None
