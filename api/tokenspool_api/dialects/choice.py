"""Which kind of body a job or a batch line has."""

from collections.abc import Mapping
from typing import Any

from tokenspool_api.dialects.body import JobBody
from tokenspool_api.dialects.chat import ChatBody
from tokenspool_api.dialects.completions import CompletionBody, PromptBody
from tokenspool_api.dialects.embeddings import EmbeddingBody
from tokenspool_api.dialects.rerank import RerankBody
from tokenspool_api.dialects.responses.body import ResponseBody
from tokenspool_shared.errors import Refusal

BODY_BY_FIELD: dict[str, type[JobBody]] = {
    "messages": ChatBody,
    "prompt": PromptBody,
    "input": EmbeddingBody,
    "query": RerankBody,
}
BODY_BY_ROUTE: dict[str, type[JobBody]] = {
    "/v1/chat/completions": ChatBody,
    "/v1/completions": CompletionBody,
    "/v1/embeddings": EmbeddingBody,
    "/v1/responses": ResponseBody,
    "/v1/rerank": RerankBody,
}


def job_body_type(value: Mapping[str, Any]) -> type[JobBody]:
    fields = [field for field in BODY_BY_FIELD if value.get(field) is not None]
    if len(fields) != 1:
        message = (
            f"A job takes exactly one of {', '.join(BODY_BY_FIELD)}, and this has {' and '.join(fields) or 'none'}."
        )
        raise Refusal("invalid_value" if fields else "missing_parameter", message, param=(fields or ["messages"])[-1])
    return BODY_BY_FIELD[fields[0]]
