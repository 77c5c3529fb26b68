"""Options whose effect the scripted engine cannot show must still reach the request."""

import pytest

from tests.api.dialects.clients import user
from tests.support.stack import parse_events
from tokenspool_api.dialects.openai.chat import ChatBody
from tokenspool_api.dialects.openai.completions import CompletionBody
from tokenspool_api.dialects.responses.body import ResponseBody
from tokenspool_api.dialects.tgi.reply import TgiStream
from tokenspool_shared.requests import Sampling
from tokenspool_shared.settings.limits import LimitSettings


async def request_of(kind, **body):
    return await kind.model_validate(body).to_request(LimitSettings())


@pytest.mark.parametrize(
    ("kind", "body"),
    [(ChatBody, {"messages": user("a")}), (CompletionBody, {"prompt": "a"}), (ResponseBody, {"input": "a"})],
)
async def test_every_sampling_option_is_passed_on(kind, body):
    same = {"temperature": 0.5, "top_k": 4, "top_p": 0.6, "min_p": 0.1, "ignore_eos": True, "max_tokens": 7}
    same |= {"presence_penalty": 1.5, "frequency_penalty": -1}
    respelt = {"repeat_penalty": 1.2, "logit_bias": {"5": -100}, "mirostat": 2, "engine_sampling": {"typical_p": 0.9}}
    sampling = (await request_of(kind, **body, **same, **respelt)).sampling
    assert sampling == Sampling(
        **same, repetition_penalty=1.2, logit_bias={5: -100}, engine_sampling={"mirostat": 2, "typical_p": 0.9}
    )
    assert None not in dict(sampling).values()


async def test_the_hubs_forms_of_a_tool_and_a_call_lose_nothing():
    schema, arguments = {"type": "object", "properties": {"city": {}}}, {"city": "Oslo"}
    called = {"role": "assistant", "tool_calls": [{"function": {"name": "go", "parameters": arguments}}]}
    request = await request_of(ChatBody, messages=[called], tools=[{"function": {"name": "go", "arguments": schema}}])
    assert (request.tools[0].parameters, request.messages[0].tool_calls[0].arguments) == (schema, '{"city":"Oslo"}')


async def test_template_variables_win_over_the_reasoning_effort():
    variables = {"enable_thinking": True, "style": None}
    quiet = await request_of(ResponseBody, input="a", reasoning={"effort": "none"})
    both = await request_of(ChatBody, messages=user("a"), reasoning_effort="none", chat_template_kwargs=variables)
    assert quiet.template_kwargs == {"reasoning_effort": "none", "enable_thinking": False}
    assert both.template_kwargs == quiet.template_kwargs | variables


async def test_the_items_of_one_turn_become_the_message_that_chat_would_send():
    call = {"name": "f", "arguments": "{}"}
    items = [
        {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm."}]},
        {"role": "assistant", "content": [{"type": "output_text", "text": "Wait."}]},
        *({"type": "function_call", "call_id": call_id} | call for call_id in "ab"),
        {"type": "function_call_output", "call_id": "a", "output": "1"},
    ]
    calls = [{"id": call_id, "function": {"name": "f", "arguments": {}}} for call_id in "ab"]
    messages = [
        {"role": "assistant", "reasoning_content": "Hm.", "content": "Wait.", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "a", "content": "1"},
    ]
    assert (await request_of(ResponseBody, input=items)).messages == (
        await request_of(ChatBody, messages=messages)
    ).messages


def test_tgi_gives_each_token_of_an_accepted_draft_its_own_frame():
    tokens = [
        {"id": 1, "token": text, "logprob": -1, "special": False, "top_logprobs": []} for text in ("a", "bQ", "R")
    ]
    frames = TgiStream().token({"index": 0, "text": "ab", "logprobs": tokens})
    assert [event.data["token"]["text"] for event in parse_events(frames.decode().split("\n"))] == ["a", "", "b"]
