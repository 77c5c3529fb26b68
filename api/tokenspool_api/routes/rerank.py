"""Cohere's and Jina's rerank route."""

from fastapi import APIRouter, Request, Response

from tokenspool_api.dialects.rerank import RerankBody
from tokenspool_api.openapi import documented_body
from tokenspool_api.synchronous import answer, read_body

router = APIRouter(tags=["Rerank"])

_EXAMPLES = {"documents": {"query": "Where is Paris?", "documents": ["Cats purr.", "Paris is in France."], "top_n": 1}}


@router.post("/v2/rerank", openapi_extra=documented_body(RerankBody, examples=_EXAMPLES))
@router.post("/v1/rerank", openapi_extra=documented_body(RerankBody, examples=_EXAMPLES))
async def rerank(request: Request) -> Response:
    """The documents by their relevance to the query, best first."""
    return await answer(request, await read_body(request, RerankBody))
