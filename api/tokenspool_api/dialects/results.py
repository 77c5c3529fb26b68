"""A completed job's result, in the dialect that it was asked in."""

from collections.abc import Callable
from typing import Any

from tokenspool_api.dialects import chat_reply, completion_reply, embeddings, rerank, tgi_reply
from tokenspool_api.dialects.responses import reply as response_reply
from tokenspool_shared.store.jobs.records import JobRecord

_RENDERERS: dict[str, Callable[[JobRecord], dict[str, Any]]] = {
    "chat": chat_reply.render,
    "completion": completion_reply.render,
    "embedding": embeddings.render,
    "rerank": rerank.render,
    "response": response_reply.render,
    "tgi": tgi_reply.render,
}


def render_result(record: JobRecord) -> dict[str, Any]:
    return _RENDERERS[record.envelope.dialect](record)
