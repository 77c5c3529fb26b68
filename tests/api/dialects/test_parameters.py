"""The rule for parameters: a hint changes nothing, a limit is a ceiling, and vLLM's extras are honoured."""

import asyncio

import pytest

from tests.api.batches.batching import Batches
from tests.api.dialects.clients import openai_client, post, prompt_seen, say, streamed, user
from tests.support.scripted_engine import expected_text
from tokenspool_api.app import DIALECTS
from tokenspool_api.http.bodies import validate
from tokenspool_shared.settings.limits import LimitSettings

CHAT, COMPLETION, RESPONSE, MESSAGE = "/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"
HI = say("hi")
BODIES = {
    CHAT: {"messages": user(HI)},
    COMPLETION: {"prompt": HI},
    RESPONSE: {"input": HI},
    MESSAGE: {"messages": user(HI), "max_tokens": 50},
}
HINTS = {
    "verbosity": "low",
    "prediction": {"type": "content", "content": "hello"},
    "prompt_cache_retention": "24h",
    "prompt_cache_options": {"comparison_response_id": "resp_1"},
    "stream_options": {"include_obfuscation": True},
    "reasoning": {"summary": "detailed"},
    "text": {"verbosity": "high"},
    "thinking_token_budget": 100,
    "length_penalty": 1.5,
    "spaces_between_special_tokens": False,
    "guided_whitespace_pattern": " ?",
    "mm_processor_kwargs": {"num_crops": 4},
}
SCHEMA = {"type": "object", "properties": {"a": {"type": "boolean"}}}
OBJECT = {"type": "json_object"}


def job_of(api, route, body):
    response = api.http.post(route, json=body)
    assert response.status_code == 200, response.text
    return api.get({"id": response.headers["X-Job-Id"]})


def translated(**body):
    return asyncio.run(validate(DIALECTS.batch_endpoints[CHAT], BODIES[CHAT] | body).to_request(LimitSettings()))


@pytest.mark.parametrize("route", BODIES)
def test_hints_give_the_same_answer(scripted, route):
    without, hinted = (job_of(scripted, route, BODIES[route] | hints) for hints in ({}, HINTS))
    assert (hinted["text"], hinted["usage"]) == ("hi", without["usage"])


@pytest.mark.parametrize("limit", [32_000, 2**53 - 1, 1e300, -1])
def test_no_limit_on_output_is_too_high(scripted, limit):
    asked = [
        (CHAT, BODIES[CHAT] | {"max_completion_tokens": limit}),
        *((route, BODIES[route] | {"max_tokens": limit}) for route in (CHAT, COMPLETION, MESSAGE)),
        (RESPONSE, BODIES[RESPONSE] | {"max_output_tokens": limit}),
        ("/generate", {"inputs": HI, "parameters": {"max_new_tokens": limit}}),
    ]
    assert [job_of(scripted, route, body)["text"] for route, body in asked] == ["hi"] * len(asked)


@pytest.mark.parametrize("route", BODIES)
def test_a_number_as_the_priority(scripted, route):
    assert job_of(scripted, route, BODIES[route] | {"priority": 5})["priority"] == "batch"


def test_a_batchs_lines_follow_the_same_rule(scripted):
    history = [
        {"role": "assistant", "content": [{"type": "thinking", "thinking": "Hm."}]},
        {"role": "tool", "content": None},
    ]
    changes = [HINTS, {"max_tokens": 32_000}, {"priority": -1, "cache_salt": "s"}, {"messages": history + user(HI)}]
    lines = [{"custom_id": str(index), "body": BODIES[CHAT] | change} for index, change in enumerate(changes)]
    batches = Batches(scripted)
    answers = batches.results(batches.run(lines, endpoint=CHAT)).values()
    assert [each["response"]["body"]["choices"][0]["message"]["content"] for each in answers] == ["hi"] * len(changes)


@pytest.mark.parametrize("route", [CHAT, COMPLETION, RESPONSE])
def test_a_lines_limit_under_any_name_overrides_the_batchs(scripted, route):
    names = ["max_tokens", "max_completion_tokens", "max_output_tokens"]
    lines = [{"custom_id": name, "body": BODIES[route] | {name: 1}} for name in names]
    batches = Batches(scripted)
    answers = batches.results(batches.run(lines, endpoint=route, defaults={"max_tokens": 2})).values()
    usages = [each["response"]["body"]["usage"] for each in answers]
    assert [usage.get("output_tokens") or usage["completion_tokens"] for usage in usages] == [1, 1, 1]


def test_without_a_generation_prompt_no_turn_is_opened(real):
    def prompt(**body):
        return post(real, "/detokenize", tokens=post(real, "/tokenize", messages=user("Hi"), **body)["tokens"])[
            "prompt"
        ]

    assert prompt() == prompt(add_generation_prompt=False) + "<|im_start|>assistant\n"


@pytest.mark.parametrize(
    "body",
    [
        {"response_format": OBJECT | {"json_schema": {"name": "x", "schema": SCHEMA}}},
        {"response_format": OBJECT | {"json_schema": SCHEMA}},
        {"response_format": OBJECT | {"schema": SCHEMA}},
        {"response_format": OBJECT, "json_schema": SCHEMA},
        {"response_format": {"type": "json_schema", "schema": SCHEMA}, "guided_json": SCHEMA},
        {"structured_outputs": {"json": SCHEMA, "json_object": True}},
    ],
)
def test_a_schema_holds_beside_json_object(body):
    assert translated(**body).grammar.json_schema == SCHEMA


@pytest.mark.parametrize(
    "part",
    [
        {"type": "thinking", "thinking": "Hm.", "signature": "x"},
        {"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]},
        {"type": "reasoning", "text": "Hm."},
        {"type": "reasoning", "reasoning": "Hm."},
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm."}]},
    ],
)
def test_replayed_thinking_becomes_the_messages_reasoning(scripted, part):
    content = [{"type": "redacted_thinking", "data": "x"}, part, {"type": "text", "text": "Yes."}]
    [message] = translated(messages=[{"role": "assistant", "content": content}]).messages
    assert (message.content, message.reasoning) == ("Yes.", "Hm.")
    turns = [[*user("A"), {"role": "assistant", "content": each}, *user(HI)] for each in (content, "Yes.")]
    assert len({prompt_seen(scripted, RESPONSE, input=each) for each in turns}) == 1


def test_a_tool_result_of_null_is_empty(scripted):
    call = {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "f"}}]}
    turns = [
        [*user("A"), call, {"role": "tool", "tool_call_id": "1", "content": each}, *user(HI)] for each in (None, "")
    ]
    assert len({prompt_seen(scripted, CHAT, messages=each) for each in turns}) == 1


RUNNING = {"include_usage": True, "continuous_usage_stats": True}


def test_each_chunk_has_its_choices_usage_so_far(scripted):
    *chunks, total, _ = streamed(scripted, COMPLETION, prompt=["a", "bcd"], max_tokens=3, stream_options=RUNNING)
    for index, prompt in enumerate((1, 3)):
        own = [each["usage"] for each in chunks if each["choices"][0]["index"] == index and each["choices"][0]["text"]]
        assert own == [{"prompt_tokens": prompt, "completion_tokens": n, "total_tokens": prompt + n} for n in (1, 2, 3)]
    assert total["usage"]["total_tokens"] == 10


def test_running_usage_goes_on_through_a_killed_worker(stack):
    first, api = stack.worker(wait=False), stack.api()
    first.wait_ready()
    text, counts = "", []
    with openai_client(api) as client:
        options = {"model": "scripted", "seed": 1, "max_tokens": 60, "stream": True, "stream_options": RUNNING}
        for chunk in client.chat.completions.create(messages=user("[pace:0.05]"), **options):
            if chunk.choices and chunk.choices[0].delta.content:
                text += chunk.choices[0].delta.content
                counts.append(chunk.usage.completion_tokens)
                if len(counts) == 2:
                    first.kill()
                    stack.worker(wait=False)
    assert (text, counts) == (expected_text(1, 60), list(range(1, 61)))
    assert api.http.get("/v1/jobs").json()["data"][0]["attempt"] == 2


def test_a_prefill_and_min_tokens_go_on_through_a_killed_worker(stack):
    first, api = stack.worker(wait=False), stack.api()
    first.wait_ready()
    messages = [*user("[pace:0.05]" + say(" ab.")), {"role": "assistant", "content": "Say"}]
    extras = {"continue_final_message": True, "min_tokens": 40, "stop_token_ids": [ord(".")], "cache_salt": "s"}
    options = {"model": "scripted", "max_tokens": 32_000, "stream": True, "extra_body": extras}
    text = ""
    with openai_client(api) as client:
        for chunk in client.chat.completions.create(messages=messages, **options):
            text += chunk.choices[0].delta.content or ""
            if text == " a":
                first.kill()
                stack.worker(wait=False)
    # The scripted model writes `_` for each token that it may not end with yet.
    assert (text, chunk.choices[0].finish_reason) == (" ab__" * 8 + " ab", "stop")
    assert api.http.get("/v1/jobs").json()["data"][0]["attempt"] == 2
