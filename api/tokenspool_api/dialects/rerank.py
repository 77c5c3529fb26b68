"""Cohere's and Jina's rerank."""

from typing import Any

from pydantic import Field

from tokenspool_api.dialects.body import Body, Items, JobBody, check_limit
from tokenspool_api.dialects.embeddings import encoder_accounts
from tokenspool_api.dialects.replies import Json, heading
from tokenspool_api.dialects.sampling import Count
from tokenspool_shared.outputs import Reranked
from tokenspool_shared.requests import RerankRequest
from tokenspool_shared.settings.limits import LimitSettings
from tokenspool_shared.store.jobs.records import JobRecord


class Document(Body):
    path = "documents[]."
    refused = {"image": ()}

    text: str


class RerankBody(JobBody):
    dialect = "rerank"
    refused = {
        "max_chunks_per_doc": (1,),
        "max_tokens_per_doc": (),
        "rank_fields": (["text"],),
        "raw_scores": (False,),
        "return_embeddings": (False,),
        "stream": (False,),
        "truncate": (True,),
        "truncate_prompt_tokens": (-1,),
        "use_activation": (True,),
    }

    query: str
    documents: Items[str | Document] = Field(min_length=1)
    top_n: Count | None = Field(None, description="Return only the best so many.")
    return_documents: bool = True

    def _texts(self) -> list[str]:
        return [document if isinstance(document, str) else document.text for document in self.documents]

    async def to_request(self, limits: LimitSettings) -> RerankRequest:
        check_limit("documents", len(self.documents), limits.max_inputs, "scores")
        return RerankRequest(query=self.query, documents=self._texts())

    def options(self) -> dict[str, Any]:
        return {"top_n": self.top_n, "documents": self._texts() if self.return_documents else None}


def render(record: JobRecord) -> Json:
    assert isinstance(record.output, Reranked)
    scores, options = record.output.scores, record.envelope.options
    best = sorted(range(len(scores)), key=scores.__getitem__, reverse=True)[: options["top_n"]]
    results: list[Json] = [{"index": index, "relevance_score": scores[index]} for index in best]
    if documents := options["documents"]:
        results = [result | {"document": {"text": documents[result["index"]]}} for result in results]
    return heading(record, "list") | {"results": results} | encoder_accounts(record)
