"""OpenAI's embeddings."""

import base64
import struct
from typing import Any, Literal

from pydantic import Field

from tokenspool_api.dialects.body import JobBody, check_limit
from tokenspool_api.dialects.prompts import Prompts, as_list
from tokenspool_api.dialects.replies import Json, heading
from tokenspool_api.dialects.sampling import Count
from tokenspool_shared.outputs import Embedded
from tokenspool_shared.requests import EmbedRequest
from tokenspool_shared.settings.limits import LimitSettings
from tokenspool_shared.store.jobs.records import JobRecord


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
    truncate: bool = Field(False, description="Cut an input that is too long, instead of refusing it.")

    @classmethod
    def respell(cls, fields: dict[str, Any]) -> dict[str, Any]:
        return {"truncate": "truncate_prompt_tokens" in fields} | fields

    async def to_request(self, limits: LimitSettings) -> EmbedRequest:
        inputs = as_list(self.input, "input")
        check_limit("input", len(inputs), limits.max_inputs, "embeddings")
        return EmbedRequest(inputs=inputs, dimensions=self.dimensions, truncate=self.truncate)

    def options(self) -> dict[str, Any]:
        return {"encoding_format": self.encoding_format}


def _floats(vector: str) -> tuple[float, ...]:
    data = base64.b64decode(vector)
    return struct.unpack(f"<{len(data) // 4}f", data)


def encoder_accounts(record: JobRecord) -> Json:
    usage = {"prompt_tokens": record.usage.prompt_tokens, "total_tokens": record.usage.total_tokens}
    return {"usage": usage, "timings": record.timings.model_dump()}


def render(record: JobRecord) -> Json:
    assert isinstance(record.output, Embedded)
    as_stored = record.envelope.options["encoding_format"] == "base64"
    data = [
        {"object": "embedding", "index": index, "embedding": vector if as_stored else _floats(vector)}
        for index, vector in enumerate(record.output.vectors)
    ]
    return heading(record, "list") | {"data": data} | encoder_accounts(record)
