"""From token events to a response's output items, and the stream events that tell of them."""

from collections.abc import Callable

from tokenspool_api.dialects.replies import Json, spell_logprobs
from tokenspool_api.dialects.responses.stored import id_of
from tokenspool_shared.outputs import Choice
from tokenspool_shared.store.jobs.records import JobRecord

# Gets an event's type and fields, and must use them at once, since items go on changing.
Tell = Callable[[str, Json], None]

# For each type of item: the prefix of its id, and the name of the events that carry its text.
_KINDS = {
    "reasoning": ("rs", "response.reasoning_text"),
    "message": ("msg", "response.output_text"),
    "function_call": ("fc", "response.function_call_arguments"),
}


class OutputItems:
    """One item is open at a time. The same token events always give the same stream events, so a reader can resume."""

    def __init__(self, record: JobRecord, tell: Tell = lambda kind, fields: None) -> None:
        self.items: list[Json] = []
        self._record = record
        self._tell = tell
        self._open: str | None = None
        self._place: Json = {}
        self._pieces: list[str] = []
        self._logprobs: list[Json] = []
        # Those of tokens that have given no text of the answer yet.
        self._early_logprobs: list[Json] = []

    def take(self, event: Json) -> None:
        if "logprobs" in event:
            self._early_logprobs += spell_logprobs(event["logprobs"])
        if "reasoning" in event:
            if self._open != "reasoning":
                self._begin("reasoning", {"summary": [], "content": []})
            self._add(event["reasoning"])
        text, said, offsets = event["text"], 0, iter(event.get("call_offsets", ()))
        for call in event.get("tool_calls", ()):
            if "id" in call:
                offset = next(offsets, len(text))
                self._say(text[said:offset])
                said = offset
                self._begin("function_call", {"call_id": call["id"], "name": call["function"]["name"], "arguments": ""})
            if call["function"]["arguments"]:
                self._add(call["function"]["arguments"])
        self._say(text[said:])

    def take_whole(self, choice: Choice) -> None:
        """Stands for the events of a finished choice."""
        event = choice.model_dump(exclude_none=True)
        self.take(event | {"tool_calls": [{"id": call["id"], "function": call} for call in event["tool_calls"]]})

    def finish(self, status: str) -> list[Json]:
        """An answer with nothing in it is an empty message."""
        if status == "completed" and self._open in (None, "reasoning"):
            self._begin("message", {"role": "assistant", "content": []})
        self._end(status)
        return self.items

    def _say(self, text: str) -> None:
        if text:
            if self._open != "message":
                self._begin("message", {"role": "assistant", "content": []})
            self._add(text)

    def _begin(self, kind: str, fields: Json) -> None:
        self._end("completed")
        index = len(self.items)
        item = {"id": f"{id_of(self._record, _KINDS[kind][0])}_{index}", "type": kind, "status": "in_progress"} | fields
        self.items.append(item)
        self._open, self._pieces, self._logprobs = kind, [], []
        self._place = {"item_id": item["id"], "output_index": index}
        self._tell("response.output_item.added", {"output_index": index, "item": item})
        if kind != "function_call":
            self._place["content_index"] = 0
            self._tell("response.content_part.added", self._place | {"part": self._part("")})

    def _add(self, text: str) -> None:
        assert self._open
        fields = self._place | {"delta": text}
        if self._open == "message":
            fields["logprobs"] = self._early_logprobs
            self._logprobs += self._early_logprobs
            self._early_logprobs = []
        self._pieces.append(text)
        self._tell(_KINDS[self._open][1] + ".delta", fields)

    def _part(self, text: str) -> Json:
        if self._open == "reasoning":
            return {"type": "reasoning_text", "text": text}
        return {"type": "output_text", "text": text, "annotations": [], "logprobs": self._logprobs}

    def _end(self, status: str) -> None:
        if self._open is None:
            return
        item, text, done = self.items[-1], "".join(self._pieces), _KINDS[self._open][1] + ".done"
        item["status"] = status
        if self._open == "function_call":
            item["arguments"] = text
            self._tell(done, self._place | {"name": item["name"], "arguments": text})
        else:
            item["content"] = [self._part(text)]
            self._tell(done, self._place | {"text": text, "logprobs": self._logprobs})
            self._tell("response.content_part.done", self._place | {"part": item["content"][0]})
        self._tell("response.output_item.done", {"output_index": len(self.items) - 1, "item": item})
        self._open = None
