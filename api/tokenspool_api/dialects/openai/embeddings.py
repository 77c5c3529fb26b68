"""OpenAI's embeddings: the body, the reply and the route."""

import base64
import struct
from typing import Any, Literal

from fastapi import APIRouter, Request, Response
from pydantic import Field

from tokenspool_api.dialects.openai.completions import Prompts, as_list
from tokenspool_api.dialects.replies import encoder_usage, heading
from tokenspool_api.dialects.sampling import Count
from tokenspool_api.http.bodies import check_limit
from tokenspool_api.http.openapi import documented_body
from tokenspool_api.jobs.dialect import Dialect, JobBody, Json
from tokenspool_api.jobs.runner import JobRunner
from tokenspool_shared.outputs import Embedded
from tokenspool_shared.requests import EmbedRequest
from tokenspool_shared.settings.limits import LimitSettings
from tokenspool_shared.store.jobs.records import JobRecord

_EXAMPLES = {"texts": {"input": ["A spool of thread", "A reel of cotton"]}}


class EmbeddingBody(JobBody):
    dialect = "embedding"
    refused = {
        "add_special_tokens": (True,),
        "embed_dtype": ("float32",),
        "endianness": ("little", "native"),
        "normalize": (),
        "stream": (False,),
        "truncate_prompt_tokens": (-1,),
        "use_activation": (),
    }

    input: Prompts
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Count | None = Field(None, description="Keep only the first so many values of each vector.")
    truncate: bool = Field(False, description="Cut an input that is too long. A model's config may set the default.")

    @classmethod
    def normalize(cls, fields: dict[str, Any]) -> dict[str, Any]:
        return {"truncate": True} | fields if "truncate_prompt_tokens" in fields else fields

    async def to_request(self, limits: LimitSettings) -> EmbedRequest:
        inputs = as_list(self.input, "input")
        check_limit("input", len(inputs), limits.max_inputs, "embeddings")
        whole = "truncate" in self.model_fields_set and not self.truncate
        return EmbedRequest(inputs=inputs, dimensions=self.dimensions, truncate=self.truncate, keep_whole=whole)

    def options(self) -> dict[str, Any]:
        return {"encoding_format": self.encoding_format}


def _floats(vector: str) -> tuple[float, ...]:
    data = base64.b64decode(vector)
    return struct.unpack(f"<{len(data) // 4}f", data)


def render(record: JobRecord) -> Json:
    assert isinstance(record.output, Embedded)
    as_stored = record.envelope.options["encoding_format"] == "base64"
    data = [
        {"object": "embedding", "index": index, "embedding": vector if as_stored else _floats(vector)}
        for index, vector in enumerate(record.output.vectors)
    ]
    return heading(record, "list") | {"data": data} | encoder_usage(record)


def _router(runner: JobRunner) -> APIRouter:
    router = APIRouter(tags=["OpenAI"])

    @router.post("/v1/embeddings", openapi_extra=documented_body(EmbeddingBody, examples=_EXAMPLES))
    async def create_embeddings(request: Request) -> Response:
        """One vector for each input."""
        return await runner.answer(request, await runner.read_body(request, EmbeddingBody))

    return router


DIALECT = Dialect(
    EmbeddingBody.dialect,
    render,
    _router,
    job_fields={"input": EmbeddingBody},
    batch_endpoints={"/v1/embeddings": EmbeddingBody},
)
