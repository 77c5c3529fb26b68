"""OpenAI's completions."""

from typing import Any

from tokenspool_api.dialects.chat import finish_reason, heading
from tokenspool_api.dialects.sampling import SamplingBody
from tokenspool_shared.outputs import Generated
from tokenspool_shared.requests import GenerateRequest
from tokenspool_shared.settings.limits import LimitSettings
from tokenspool_shared.store.records import JobRecord


class CompletionBody(SamplingBody):
    dialect = "completion"

    prompt: str

    async def to_request(self, limits: LimitSettings) -> GenerateRequest:
        return GenerateRequest(prompts=[self.prompt], **self.generation_fields(limits, self.max_tokens))


def render(record: JobRecord) -> dict[str, Any]:
    assert isinstance(record.output, Generated)
    choices = [
        {"index": choice.index, "text": choice.text, "finish_reason": finish_reason(choice.finish_reason)}
        for choice in record.output.choices
    ]
    return heading(record, "text_completion") | {"choices": choices, "usage": record.usage.model_dump()}
