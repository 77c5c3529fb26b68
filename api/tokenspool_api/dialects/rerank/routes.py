"""The rerank routes, with their body and their reply."""

from typing import Any

from fastapi import APIRouter, Request, Response
from pydantic import Field

from tokenspool_api.dialects.replies import encoder_usage, heading
from tokenspool_api.dialects.sampling import Count
from tokenspool_api.http.bodies import Body, Items, check_limit
from tokenspool_api.http.openapi import documented_body
from tokenspool_api.jobs.dialect import Dialect, JobBody, Json
from tokenspool_api.jobs.runner import JobRunner
from tokenspool_shared.outputs import Reranked
from tokenspool_shared.requests import RerankRequest
from tokenspool_shared.settings.limits import LimitSettings
from tokenspool_shared.store.jobs.records import JobRecord

_EXAMPLES = {"documents": {"query": "Where is Paris?", "documents": ["Cats purr.", "Paris is in France."], "top_n": 1}}


class Document(Body):
    path = "documents[]."
    refused = {"image": ()}

    text: str


class RerankBody(JobBody):
    dialect = "rerank"
    refused = {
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
    return heading(record, "list") | {"results": results} | encoder_usage(record)


def _router(runner: JobRunner) -> APIRouter:
    router = APIRouter(tags=["Rerank"])

    @router.post("/v2/rerank", openapi_extra=documented_body(RerankBody, examples=_EXAMPLES))
    @router.post("/v1/rerank", openapi_extra=documented_body(RerankBody, examples=_EXAMPLES))
    async def rerank(request: Request) -> Response:
        """The documents by their relevance to the query, best first."""
        return await runner.answer(request, await runner.read_body(request, RerankBody))

    return router


DIALECT = Dialect(
    RerankBody.dialect, render, _router, job_fields={"query": RerankBody}, batch_endpoints={"/v1/rerank": RerankBody}
)
