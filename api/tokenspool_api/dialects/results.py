"""A completed job's result, in the dialect that it was asked in."""

from collections.abc import Callable
from typing import Any

from tokenspool_api.dialects import chat, completions
from tokenspool_shared.store.records import JobRecord

_RENDERERS: dict[str, Callable[[JobRecord], dict[str, Any]]] = {
    "chat": chat.render,
    "completion": completions.render,
}


def render_result(record: JobRecord) -> dict[str, Any]:
    return _RENDERERS[record.envelope.dialect](record)
