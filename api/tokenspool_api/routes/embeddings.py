"""OpenAI's embeddings route."""

from fastapi import APIRouter, Request, Response

from tokenspool_api.dialects.embeddings import EmbeddingBody
from tokenspool_api.openapi import documented_body
from tokenspool_api.synchronous import answer, read_body

router = APIRouter(tags=["OpenAI"])

_EXAMPLES = {"texts": {"input": ["A spool of thread", "A reel of cotton"]}}


@router.post("/v1/embeddings", openapi_extra=documented_body(EmbeddingBody, examples=_EXAMPLES))
async def create_embeddings(request: Request) -> Response:
    """One vector for each input."""
    return await answer(request, await read_body(request, EmbeddingBody))
