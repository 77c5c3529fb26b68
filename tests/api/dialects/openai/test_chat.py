import json

import openai
import pytest
from openai.types.chat import ChatCompletion
from pydantic import BaseModel

from tests.api.dialects.clients import (
    MODEL,
    WEATHER,
    WEATHER_TOOL,
    call_json,
    post,
    prompt_seen,
    say,
    streamed,
    tagged_call,
    user,
)
from tests.support.scripted_engine import expected_text

ROUTE = "/v1/chat/completions"
AWKWARD = "a\nb\r\nc\rd\u2028e\u2029f\x85g 😀 漢字\n\ndata: [DONE]\n\n"


class City(BaseModel):
    city: str


def chat(client, content, **options):
    return client.chat.completions.create(model=MODEL, messages=user(content), **options)


def test_a_reply_has_the_answer_its_usage_its_timings_and_its_job(client, scripted):
    raw = client.chat.completions.with_raw_response.create(model=MODEL, messages=user(say("Hello")))
    reply = raw.parse()
    assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == ("Hello", "stop")
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (len("<user>[say:Hello]\n<assistant>"), 6)
    assert reply.usage.prompt_tokens_details.cached_tokens == reply.timings["cached_tokens"] == 0
    assert all(reply.timings[name] >= 0 for name in ("queued_s", "prompt_s", "first_token_s"))
    assert "tokens_per_s" in reply.timings
    assert scripted.get({"id": raw.headers["x-job-id"]})["result"] == json.loads(raw.text)


@pytest.mark.parametrize(
    "variant",
    [
        {"messages": user([{"type": "text", "text": "hi"}])},
        {"messages": user(["hi"])},
        {"messages": [{"role": "user", "content": "hi", "name": None, "tool_calls": None, "extra": 1}]},
        dict.fromkeys(["stop", "n", "stream", "tools", "tool_choice", "top_p", "response_format", "audio", "model"]),
        {"max_tokens": None, "max_completion_tokens": 8},
        {"max_tokens": 99, "max_completion_tokens": 8},
        {"max_tokens": 8.0, "seed": 5.0, "n": 1.0, "temperature": 1, "top_k": -1},
        {"made_up": {"a": [1]}, "user": "u", "store": False, "tools": [], "stop": [], "logit_bias": {}},
        {"min_tokens": 0, "modalities": ["text"], "typical_p": 1.0, "mirostat": 0, "mirostat_eta": 0.1, "echo": False},
        {"response_format": {"type": "text"}, "service_tier": "auto", "stream_options": {"include_usage": True}},
    ],
)
def test_ordinary_variants_give_the_same_answer(scripted, variant):
    reply = post(scripted, ROUTE, **{"messages": user("hi"), "max_tokens": 8, "seed": 5} | variant)
    assert reply["choices"][0]["message"]["content"] == expected_text(5, 8)
    assert reply["usage"]["prompt_tokens"] == len("<user>hi\n<assistant>")


def test_every_role_reaches_the_template(scripted):
    messages = [
        {"role": "developer", "content": [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]},
        {"role": "user", "content": "c"},
        {"role": "assistant", "content": [{"type": "refusal", "refusal": "no"}]},
        {"role": "user", "content": ""},
    ]
    rendered = "<system>a\nb\n<user>c\n<assistant>no\n<user>\n<assistant>"
    assert prompt_seen(scripted, ROUTE, messages=messages, max_tokens=1) == len(rendered)


def test_choices_differ_and_stream_as_they_are_returned(client):
    options = {"n": 3, "seed": 9, "max_tokens": 12}
    texts = [expected_text(9, 12, choice) for choice in range(3)]
    assert [choice.message.content for choice in chat(client, "go", **options).choices] == texts
    pieces = [chunk.choices[0] for chunk in chat(client, "go", stream=True, **options)]
    for index, text in enumerate(texts):
        own = [piece for piece in pieces if piece.index == index]
        assert "".join(piece.delta.content or "" for piece in own) == text
        assert own[0].delta.role == "assistant"
        assert [piece.finish_reason for piece in own] == [None] * (len(own) - 1) + ["length"]


def test_line_breaks_and_split_characters_survive_every_reader(client, scripted):
    with client.chat.completions.stream(model=MODEL, messages=user(say(AWKWARD))) as stream:
        assert stream.get_final_completion().choices[0].message.content == AWKWARD
    chunks = streamed(scripted, ROUTE, messages=user(say(AWKWARD)))
    assert "".join(chunk["choices"][0]["delta"].get("content", "") for chunk in chunks[:-1]) == AWKWARD


@pytest.mark.parametrize(
    ("said", "stop", "sent"), [("PQRST", "QRS", "P"), ("PQRX", ["QRS"], "PQRX"), ("PQ", "QR", "PQ")]
)
def test_a_stop_string_is_never_sent(client, said, stop, sent):
    pieces = [chunk.choices[0] for chunk in chat(client, say(said), stop=stop, stream=True)]
    assert "".join(piece.delta.content or "" for piece in pieces) == sent
    assert pieces[-1].finish_reason == "stop"


@pytest.mark.parametrize("include_usage", [True, False])
def test_usage_comes_in_a_last_empty_chunk_only_if_asked(scripted, include_usage):
    *chunks, done = streamed(scripted, ROUTE, messages=user(say("ab")), stream_options={"include_usage": include_usage})
    assert done == "[DONE]"
    assert [chunk for chunk in chunks if not chunk["choices"]] == chunks[-1:] * include_usage
    assert [chunk["usage"]["completion_tokens"] for chunk in chunks if chunk.get("usage")] == [3] * include_usage
    assert chunks[-1]["timings"]["first_token_s"] > 0


def test_logprobs_cover_the_text_and_leave_out_the_end_token(client):
    options = {"logprobs": True, "top_logprobs": 3}
    tokens = chat(client, say("aé"), **options).choices[0].logprobs.content
    assert bytes(byte for token in tokens for byte in token.bytes).decode() == "aé"
    assert (tokens[0].logprob, [rival.token for rival in tokens[0].top_logprobs]) == (-97 / 256, ["a", "b", "c"])
    pieces = [chunk.choices[0].logprobs for chunk in chat(client, say("aé"), stream=True, **options)]
    assert [token for piece in pieces if piece for token in piece.content] == tokens


def test_reasoning_is_split_from_the_answer(client):
    said = say("<think>\nHmm.\n</think>\n\nYes.")
    message = chat(client, said).choices[0].message
    assert (message.reasoning, message.reasoning_content, message.content) == ("Hmm.", "Hmm.", "Yes.")
    deltas = [chunk.choices[0].delta for chunk in chat(client, said, stream=True)]
    assert "".join(getattr(delta, "reasoning_content", "") for delta in deltas) == "Hmm."
    assert "".join(delta.content or "" for delta in deltas) == "Yes."


def test_a_named_call_streams_and_its_result_is_accepted(client):
    options = {"tools": [WEATHER_TOOL], "tool_choice": {"type": "function", "function": {"name": "weather"}}}
    with client.chat.completions.stream(model=MODEL, messages=user(say(call_json("Oslo"))), **options) as stream:
        chunks = [event.chunk for event in stream if event.type == "chunk"]
        choice = stream.get_final_completion().choices[0]
    first, *later = [call.to_dict() for chunk in chunks for call in chunk.choices[0].delta.tool_calls or ()]
    [call] = choice.message.tool_calls
    assert (first["index"], first["id"], first["type"], first["function"]["name"]) == (
        0,
        call.id,
        "function",
        "weather",
    )
    assert {frozenset(delta | delta["function"]) for delta in later} == {frozenset(["index", "function", "arguments"])}
    assert (json.loads(call.function.arguments), choice.finish_reason) == ({"city": "Oslo"}, "tool_calls")

    result = {"role": "tool", "tool_call_id": call.id, "content": [{"type": "text", "text": say("Cold.")}]}
    messages = [*user("Weather?"), choice.message, result]
    reply = client.chat.completions.create(model=MODEL, messages=messages, tools=[WEATHER_TOOL])
    assert reply.choices[0].message.content == "Cold."


@pytest.mark.parametrize(
    ("options", "cities"),
    [
        ({}, ["Oslo", "Rome"]),
        ({"parallel_tool_calls": False}, ["Oslo"]),
        ({"tool_choice": "none"}, []),
        ({"tool_choice": {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": []}}}, []),
        (
            {"tool_choice": {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [WEATHER_TOOL]}}},
            ["Oslo", "Rome"],
        ),
    ],
)
def test_the_tool_choice_decides_which_calls_are_read(client, options, cities):
    choice = chat(client, say(tagged_call("Oslo") + tagged_call("Rome")), tools=[WEATHER_TOOL], **options).choices[0]
    assert [json.loads(call.function.arguments)["city"] for call in choice.message.tool_calls or ()] == cities
    assert (choice.message.content is None, choice.finish_reason) == (bool(cities), "tool_calls" if cities else "stop")


def test_the_older_functions_form_is_answered_in_kind(client):
    options = {"functions": [WEATHER], "function_call": {"name": "weather"}}
    choice = chat(client, say(call_json("Oslo")), **options).choices[0]
    assert (choice.finish_reason, choice.message.function_call.arguments) == ("function_call", '{"city": "Oslo"}')
    deltas = [
        chunk.choices[0].delta.function_call for chunk in chat(client, say(call_json("Oslo")), stream=True, **options)
    ]
    assert "".join(delta.arguments for delta in deltas if delta) == '{"city": "Oslo"}'
    messages = [*user("Weather?"), choice.message, {"role": "function", "name": "weather", "content": say("Cold.")}]
    assert client.chat.completions.create(model=MODEL, messages=messages).choices[0].message.content == "Cold."


async def test_the_async_client_streams_and_parses(scripted):
    async with openai.AsyncOpenAI(base_url=f"{scripted.url}/v1", api_key="unused") as client:
        options = {"model": MODEL, "messages": user(say('{"city": "Oslo"}')), "response_format": City}
        assert (await client.chat.completions.parse(**options)).choices[0].message.parsed == City(city="Oslo")
        async with client.chat.completions.stream(**options) as stream:
            assert (await stream.get_final_completion()).choices[0].message.parsed == City(city="Oslo")


@pytest.mark.parametrize("stream", [False, True])
def test_a_prompt_past_the_context_is_a_400_with_the_numbers(client, stream):
    with pytest.raises(openai.BadRequestError, match=r"8192 tokens.*9018 tokens") as caught:
        chat(client, "x" * 9000, stream=stream)
    assert (caught.value.code, caught.value.param) == ("context_length_exceeded", "messages")


@pytest.mark.parametrize(
    ("option", "tokens"),
    [({"truncate": {"keep": 20}}, 8182), ({"truncate_prompt_tokens": -1}, 8182), ({"truncate_prompt_tokens": 50}, 50)],
)
def test_truncation_fits_a_long_prompt(scripted, option, tokens):
    assert prompt_seen(scripted, ROUTE, messages=user("x" * 9000), max_tokens=10, **option) == tokens


def test_an_engine_failure_is_one_error_and_no_ending(client, scripted):
    *chunks, last = streamed(scripted, ROUTE, messages=user("[fail:3]"))
    assert last["error"]["code"] == "engine_error"
    assert [chunk["choices"][0]["finish_reason"] for chunk in chunks] == [None] * 4
    with pytest.raises(openai.APIError, match="Scripted failure"):
        list(chat(client, "[fail:3]", stream=True))
    with pytest.raises(openai.InternalServerError):
        chat(client, "[fail:3]")


def test_a_job_takes_the_same_options_and_gives_the_same_result(scripted):
    job = scripted.run(messages=user(say(tagged_call("Oslo"))), tools=[WEATHER_TOOL], service_tier="flex")
    assert job["priority"] == "batch"
    assert ChatCompletion.model_validate(job["result"]).choices[0].message.tool_calls[0].function.name == "weather"
