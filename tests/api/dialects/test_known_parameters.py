"""Every parameter that the clients' own types know is honoured, refused, or listed as having no effect."""

from pathlib import Path

import huggingface_hub as hub
import pytest
from anthropic.types import message_create_params as message
from openai.types import EmbeddingCreateParams, completion_create_params, shared_params
from openai.types.chat import ChatCompletionStreamOptionsParam
from openai.types.chat import completion_create_params as chat
from openai.types.responses import FunctionToolParam, ResponseTextConfigParam
from openai.types.responses import response_create_params as response

from tokenspool_api.dialects.anthropic.body import MessageBody
from tokenspool_api.dialects.openai.chat import ChatBody
from tokenspool_api.dialects.openai.completions import CompletionBody
from tokenspool_api.dialects.openai.embeddings import EmbeddingBody
from tokenspool_api.dialects.responses.body import ReasoningOptions, ResponseBody, TextOptions
from tokenspool_api.dialects.sampling import StreamOptions
from tokenspool_api.dialects.tgi.body import TgiParameters
from tokenspool_api.dialects.tools import Function

MANUAL = (Path(__file__).parents[3] / "docs/api.md").read_text()
WITHOUT_EFFECT = MANUAL.partition("### Accepted without effect")[2].partition("\n## ")[0]


@pytest.mark.parametrize(
    ("theirs", "ours", "read_elsewhere"),
    [
        (chat.CompletionCreateParamsBase, ChatBody, {"function_call"}),
        (completion_create_params.CompletionCreateParamsBase, CompletionBody, set()),
        (response.ResponseCreateParamsBase, ResponseBody, set()),
        (EmbeddingCreateParams, EmbeddingBody, set()),
        (ChatCompletionStreamOptionsParam, StreamOptions, set()),
        (response.StreamOptions, StreamOptions, set()),
        (ResponseTextConfigParam, TextOptions, set()),
        (shared_params.Reasoning, ReasoningOptions, set()),
        (shared_params.FunctionDefinition, Function, set()),
        (FunctionToolParam, Function, {"type"}),
        (message.MessageCreateParamsBase, MessageBody, {"stop_sequences"}),
        (hub.ChatCompletionInput, ChatBody, set()),
        (hub.TextGenerationInputGenerateParameters, TgiParameters, set()),
    ],
)
def test_no_known_parameter_is_dropped_in_silence(theirs, ours, read_elsewhere):
    unread = theirs.__annotations__.keys() - ours.model_fields.keys() - ours.refused.keys() - read_elsewhere
    assert [name for name in unread if f"`{name}`" not in WITHOUT_EFFECT] == []
