"""Anthropic's SDK, against the scripted engine."""

import itertools

import anthropic
import pytest

from tests.api.dialects.clients import MODEL, WEATHER, anthropic_client, say, tagged_call, user
from tests.support.scripted_engine import expected_text

TOOL = {"name": "weather", "description": WEATHER["description"], "input_schema": WEATHER["parameters"]}


@pytest.fixture
def client(scripted):
    with anthropic_client(scripted) as client:
        yield client


@pytest.fixture(params=["whole", "streamed"])
def ask(request, client):
    """Gives the message for a prompt or a conversation. Of a stream, that is what the SDK puts together."""

    def ask(prompt, **options):
        options = {"model": MODEL, "max_tokens": 500} | options
        messages = user(prompt) if isinstance(prompt, str) else prompt
        if request.param == "whole":
            return client.messages.create(messages=messages, **options)
        with client.messages.stream(messages=messages, **options) as stream:
            return stream.get_final_message()

    return ask


def contents(message):
    fields = {"text": "text", "thinking": "thinking", "tool_use": "input"}
    return [(block.type, getattr(block, fields[block.type])) for block in message.content]


def test_an_answer_has_its_text_its_reason_and_its_usage(ask, scripted):
    message = ask(say("Héllo\u2028"), system="Be brief.", metadata={"user_id": None}, service_tier="standard_only")
    assert (contents(message), message.stop_reason) == ([("text", "Héllo\u2028")], "end_turn")
    job = scripted.get({"id": message.id.replace("msg_", "job_")})
    assert (job["result"]["id"], job["result"]["content"][0]["text"]) == (message.id, "Héllo\u2028")
    assert (message.usage.input_tokens, message.usage.output_tokens) == (job["usage"]["prompt_tokens"], 10)


@pytest.mark.parametrize("count", [0, 7])
def test_an_answer_ends_at_max_tokens(ask, count):
    message = ask("go", max_tokens=count, extra_body={"seed": 3})
    assert contents(message) == [("text", expected_text(3, count))] * bool(count)
    assert (message.stop_reason, message.usage.output_tokens) == ("max_tokens", count)


def test_an_answer_names_the_sequence_that_stopped_it(ask):
    message = ask(say("one, two; three"), stop_sequences=["three", "; "])
    assert contents(message) == [("text", "one, two")]
    assert (message.stop_reason, message.stop_sequence) == ("stop_sequence", "; ")
    assert ask(say("one"), stop_sequences=["two"]).stop_sequence is None


def test_thinking_text_and_calls_are_blocks_in_the_order_written(ask):
    output = f"<think>Hm.</think>First{tagged_call('Oslo')}{tagged_call('Rome')}Done"
    message = ask(say(output), tools=[TOOL], thinking={"type": "enabled", "budget_tokens": 1024})
    calls = [("tool_use", {"city": "Oslo"}), ("tool_use", {"city": "Rome"})]
    assert contents(message) == [("thinking", "Hm."), ("text", "First"), *calls, ("text", "Done")]
    assert message.stop_reason == "tool_use"
    assert message.content[0].signature
    assert message.content[2].id != message.content[3].id
    assert message.usage.output_tokens_details.thinking_tokens == len("<think>Hm.</think>")


def test_a_reply_can_be_sent_back_with_its_results(ask):
    script = say(f"<think>Hm.</think>{tagged_call('Oslo')}")
    first = ask(script, tools=[TOOL])
    result = {"type": "tool_result", "tool_use_id": first.content[1].id, "content": say("Rain.")}
    second = ask([*user("Weather?"), {"role": "assistant", "content": first.content}, *user([result])], tools=[TOOL])
    assert (contents(second), second.stop_reason) == ([("text", "Rain.")], "end_turn")


def test_a_call_that_is_cut_short_gives_no_arguments_to_run(client):
    output = tagged_call("Oslo")
    message = client.messages.create(model=MODEL, messages=user(say(output)), tools=[TOOL], max_tokens=len(output) - 18)
    assert (contents(message), message.stop_reason) == ([("tool_use", {"INVALID_JSON": '{"city": "Os'})], "max_tokens")


def test_a_stream_has_the_protocols_events_in_order(client):
    prompt = user(say(f"<think>a</think>b{tagged_call('Oslo')}"))
    events = client.messages.create(model=MODEL, messages=prompt, tools=[TOOL], max_tokens=500, stream=True)
    kinds = [event.delta.type if event.type == "content_block_delta" else event.type for event in events]
    blocks = [["thinking_delta", "signature_delta"], ["text_delta"], ["input_json_delta"]]
    middle = [kind for deltas in blocks for kind in ("content_block_start", *deltas, "content_block_stop")]
    assert [kind for kind, _ in itertools.groupby(kinds)] == ["message_start", *middle, "message_delta", "message_stop"]


@pytest.mark.parametrize(
    ("options", "status", "kind", "words"),
    [
        ({"model": "other"}, 404, "not_found_error", "Known models: scripted"),
        ({"max_tokens": -2}, 400, "invalid_request_error", "max_tokens"),
        ({"system": "long " * 2000}, 400, "invalid_request_error", "prompt is too long"),
    ],
)
def test_an_error_has_anthropics_shape_and_a_real_status(ask, options, status, kind, words):
    with pytest.raises(anthropic.APIStatusError, match=words) as caught:
        ask("go", **options)
    assert caught.value.status_code == status
    assert anthropic.types.ErrorResponse.model_validate(caught.value.body).error.type == kind


def test_a_failure_in_mid_answer_is_raised(ask):
    with pytest.raises(anthropic.APIStatusError, match="Scripted failure") as caught:
        ask("[fail:5]")
    assert caught.value.body["error"]["type"] == "api_error"


def test_the_count_of_tokens_is_that_of_the_request(client):
    body = {"model": MODEL, "system": "Be brief.", "messages": user("Héllo"), "tools": [TOOL]}
    assert client.messages.count_tokens(**body).input_tokens == (
        client.messages.create(max_tokens=1, **body).usage.input_tokens
    )
    assert client.beta.messages.count_tokens(model=MODEL, messages=user("long " * 2000)).input_tokens > 10_000
    with pytest.raises(anthropic.NotFoundError) as caught:
        client.messages.count_tokens(model="other", messages=user("a"))
    assert caught.value.body["error"]["type"] == "not_found_error"


def test_the_models_are_listed(client):
    assert [(model.id, model.max_input_tokens) for model in client.models.list()] == [(MODEL, 8192)]
    assert client.models.retrieve(MODEL).display_name == MODEL


def test_a_wrong_key_is_refused_in_anthropics_shape(stack):
    with (
        anthropic_client(stack.api(api_keys="the-key")) as client,
        pytest.raises(anthropic.AuthenticationError) as caught,
    ):
        client.messages.create(model=MODEL, messages=user("a"), max_tokens=1)
    assert (caught.value.body["type"], caught.value.body["error"]["type"]) == ("error", "authentication_error")


def test_a_stream_goes_on_through_a_worker_killed_in_a_call(stack):
    first, api = stack.worker(wait=False), stack.api(api_keys="the-key", key="the-key")
    first.wait_ready()
    city = "Llanfairpwllgwyngyll" * 5
    prompt = user(f"[pace:0.01]{say(f'<think>Hm.</think>Wait.{tagged_call(city)}')}")
    with (
        anthropic_client(api, "the-key") as client,
        client.messages.stream(model=MODEL, messages=prompt, tools=[TOOL], max_tokens=500) as stream,
    ):
        next(event for event in stream if event.type == "input_json")
        first.kill()
        stack.worker(wait=False)
        message = stream.get_final_message()
    assert contents(message) == [("thinking", "Hm."), ("text", "Wait."), ("tool_use", {"city": city})]
    assert api.get({"id": stream.response.headers["X-Job-Id"]})["attempt"] == 2
