"""Reads what each batch line came to."""

import json
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

from tokenspool.bulk.items import Item

Status = Literal["ok", "cut_off", "failed", "skipped", "pending"]


@dataclass(frozen=True, slots=True)
class Answer:
    """`result` is OpenAI's output line. `value` is text, parsed JSON, tool calls or an embedding, or a list of them."""

    item: Item
    status: Status
    value: Any = None
    error: str | None = None
    result: dict[str, Any] | None = None


def read_answer(item: Item, result: dict[str, Any] | None, *, finished: bool, is_json: bool) -> Answer:
    if item.body is None:
        return Answer(item, "skipped", error="The prompt's columns are empty.")
    if result is None:
        return (
            Answer(item, "failed", error="The batch ended before this line ran.")
            if finished
            else Answer(item, "pending")
        )
    body = (result.get("response") or {}).get("body") or {}
    if error := result.get("error") or body.get("error"):
        return Answer(item, "failed", error=error["message"], result=result)
    values = _values(body)
    if body.get("status") == "incomplete" or any(c.get("finish_reason") == "length" for c in body.get("choices", [])):
        reason = "The answer reached the token limit."
        return Answer(item, "cut_off", _one_or_all(values), reason, result)
    if is_json:
        with suppress(ValueError, TypeError):
            values = [json.loads(text) for text in values]
    return Answer(item, "ok", _one_or_all(values), result=result)


def _values(body: dict[str, Any]) -> list[Any]:
    if "choices" in body:
        messages = [choice.get("message") or {"content": choice["text"]} for choice in body["choices"]]
        return [message.get("content") or message.get("tool_calls") or "" for message in messages]
    if "output" in body:
        parts = [part for output in body["output"] if output["type"] == "message" for part in output["content"]]
        return ["".join(part.get("text", "") for part in parts)]
    return [entry["embedding"] for entry in body["data"]] if "data" in body else [body]


def _one_or_all(values: list[Any]) -> Any:
    return values[0] if len(values) == 1 else values
