import json

import openai
import pytest
from pydantic import BaseModel

from tests.api.dialects.clients import MODEL, WEATHER, call_json, openai_client, post, say, streamed, tagged_call, user
from tests.support.processes import wait_until
from tests.support.scripted_engine import expected_text

ROUTE = "/v1/responses"
TOOLS = [{"type": "function", **WEATHER, "strict": False}]
THOUGHT = "<think>Hm.</think>"


class City(BaseModel):
    city: str


def respond(client, text, **options):
    return client.responses.create(model=MODEL, input=text, **options)


def kinds(events):
    """In order, without repeats in a row."""
    names = [event.type.removeprefix("response.") for event in events]
    return [name for name, before in zip(names, [None, *names], strict=False) if name != before]


def test_a_response_is_created_retrieved_and_deleted(client, scripted):
    response = respond(client, say("Hello"), instructions="Be brief.", metadata={"a": "b"}, temperature=0.5)
    assert (response.status, response.output_text, response.usage.output_tokens) == ("completed", "Hello", 6)
    assert (response.instructions, response.metadata, response.temperature) == ("Be brief.", {"a": "b"}, 0.5)
    assert client.responses.retrieve(response.id) == response
    client.responses.delete(response.id)
    for act in (client.responses.retrieve, client.responses.cancel, client.responses.delete):
        with pytest.raises(openai.NotFoundError):
            act(response.id)
    assert scripted.http.get(f"/v1/jobs/{response.id.replace('resp', 'job')}").status_code == 404


def test_only_a_stored_response_can_be_found(client, scripted):
    for response_id in (respond(client, say("a"), store=False).id, scripted.run()["id"], "resp_0", "x"):
        with pytest.raises(openai.NotFoundError):
            client.responses.retrieve(response_id)
        with pytest.raises(openai.NotFoundError) as caught:
            respond(client, "go", previous_response_id=response_id)
        assert caught.value.param == "previous_response_id"


def test_an_answer_cut_by_the_limit_is_incomplete(client):
    last = list(respond(client, say("Hello"), max_output_tokens=2, stream=True))[-1]
    assert (last.type, last.response.output_text) == ("response.incomplete", "He")
    assert (last.response.incomplete_details.reason, last.response.output[0].status) == (
        "max_output_tokens",
        "incomplete",
    )


def test_reasoning_text_and_calls_stream_as_items_one_after_another(client):
    said = say(THOUGHT + "Look\u2028é" + tagged_call("Oslo") + tagged_call("Rome"))
    with client.responses.stream(model=MODEL, input=said, tools=TOOLS) as stream:
        events = list(stream)
        final = stream.get_final_response()

    def item(name, parts=True):
        inner = [f"{name}.delta", f"{name}.done"]
        return [
            "output_item.added",
            *(["content_part.added", *inner, "content_part.done"] if parts else inner),
            "output_item.done",
        ]

    calls = item("function_call_arguments", parts=False) * 2
    assert kinds(events) == [
        "created",
        "in_progress",
        *item("reasoning_text"),
        *item("output_text"),
        *calls,
        "completed",
    ]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    thought, _, *called = final.output
    assert (thought.content[0].text, final.output_text) == ("Hm.", "Look\u2028é")
    assert [json.loads(call.arguments)["city"] for call in called] == ["Oslo", "Rome"]
    assert final.usage.output_tokens_details.reasoning_tokens == len(THOUGHT)
    assert list(client.responses.retrieve(final.id, stream=True))[-1].response == client.responses.retrieve(final.id)


@pytest.mark.parametrize("tokens_per_step", [1, 30, 1000])
def test_text_between_calls_keeps_its_place_and_its_id_however_the_tokens_arrive(stack, tokens_per_step):
    stack.worker(engine_option={"tokens_per_step": tokens_per_step})
    said = say(f"{tagged_call('Oslo')}Next é.{tagged_call('Rome')}Done.")
    with openai_client(stack.api()) as client:
        final = list(respond(client, said, tools=TOOLS, stream=True))[-1].response
        shown = [item.content[0].text if item.type == "message" else item.arguments for item in final.output]
        assert shown == ['{"city": "Oslo"}', "Next é.", '{"city": "Rome"}', "Done."]
        assert client.responses.retrieve(final.id).output == final.output
        assert respond(client, [{"id": item.id} for item in final.output], max_output_tokens=1).usage


def test_an_unfinished_response_has_its_reasoning_and_its_calls(client):
    said = "[pace:0.01]" + say(THOUGHT + tagged_call("Oslo") + "x" * 7000)
    response = respond(client, said, tools=TOOLS, background=True)
    wait_until(lambda: client.responses.retrieve(response.id).output_text, what="some text")
    for act, status in ((client.responses.retrieve, "in_progress"), (client.responses.cancel, "incomplete")):
        thought, call, message = act(response.id).output
        assert (thought.content[0].text, call.arguments, message.status) == ("Hm.", '{"city": "Oslo"}', status)
    assert respond(client, [{"id": call.id}], max_output_tokens=1).usage


@pytest.mark.parametrize(
    ("given", "shown"),
    [
        ({"type": "json_object"}, {"type": "json_object"}),
        ({"type": "regex", "value": "a"}, {"type": "text"}),
        (
            {"type": "json_schema", "json_schema": {"schema": {"const": 1}}},
            {"type": "json_schema", "name": "output", "schema": {"const": 1}, "description": None, "strict": True},
        ),
    ],
)
def test_another_routes_form_of_a_format_comes_back_in_this_ones(client, given, shown):
    assert client.responses.create(input=say("1"), text={"format": given}).text.format.to_dict() == shown


def test_retrieve_refuses_what_it_cannot_add(client):
    include = {"include": ["message.output_text.logprobs"]}
    assert client.responses.retrieve(respond(client, say("a"), **include).id, **include).output[0].content[0].logprobs
    with pytest.raises(openai.BadRequestError) as caught:
        client.responses.retrieve(respond(client, say("a")).id, **include)
    assert caught.value.param == "include"


def test_a_forced_call_and_its_output_go_round(client):
    choice = {"type": "function", "name": "weather"}
    first = respond(client, say(call_json("Oslo")), tools=TOOLS, tool_choice=choice)
    [call] = first.output
    assert (call.name, json.loads(call.arguments), first.tool_choice.name) == ("weather", {"city": "Oslo"}, "weather")
    result = {"type": "function_call_output", "call_id": call.call_id, "output": say("Cold.")}
    assert respond(client, [*user("Weather?"), call, result], tools=TOOLS).output_text == "Cold."


def test_a_chain_a_reference_and_a_full_history_give_one_prompt(client):
    def tokens(items, **options):
        return respond(client, items, max_output_tokens=1, instructions="new", **options).usage.input_tokens

    first = respond(client, "one", instructions="not inherited", max_output_tokens=4)
    second = respond(client, "two", previous_response_id=first.id, max_output_tokens=5)
    expected = len("<system>new\n<user>one\n<assistant>1234\n<user>two\n<assistant>12345\n<user>three\n<assistant>")
    reference = {"type": "item_reference", "id": second.output[0].id}
    assert tokens([*user("one"), *first.output, *user("two"), *second.output, *user("three")]) == expected
    assert tokens([*user("one"), *first.output, *user("two"), reference, *user("three")]) == expected
    client.responses.delete(first.id)
    assert tokens("three", previous_response_id=second.id) == expected


def test_parse_gives_a_pydantic_model(client):
    parsed = client.responses.parse(model=MODEL, input=say('{"city": "Oslo"}'), text_format=City)
    assert (parsed.output_parsed, parsed.text.format.name) == (City(city="Oslo"), "City")


def test_logprobs_are_the_same_streamed_and_stored(client):
    events = list(respond(client, say("aé"), top_logprobs=2, stream=True))
    tokens = events[-1].response.output[0].content[0].logprobs
    assert bytes(byte for token in tokens for byte in token.bytes).decode() == "aé"
    assert sum(len(event.logprobs) for event in events if event.type == "response.output_text.delta") == 3
    assert client.responses.retrieve(events[-1].response.id).output[0].content[0].logprobs == tokens


def test_a_background_stream_is_left_and_resumed(client):
    options = {"background": True, "stream": True, "max_output_tokens": 40, "extra_body": {"seed": 4}}
    with respond(client, "[pace:0.02]", **options) as stream:
        early = [next(stream) for _ in range(8)]
    response_id = early[0].response.id
    late = list(client.responses.retrieve(response_id, stream=True, starting_after=7))
    assert [event.sequence_number for event in early + late] == list(range(len(early + late)))
    assert "".join(getattr(event, "delta", "") for event in early + late) == expected_text(4, 40)
    assert list(client.responses.retrieve(response_id, stream=True)) == early + late
    with client.responses.stream(response_id=response_id, starting_after=7) as stream:
        assert next(stream).sequence_number == 8


def test_a_background_response_answers_at_once_and_is_cancelled_with_its_text(client):
    response = respond(client, "[pace:0.05]", background=True)
    assert (response.status, response.background) == ("queued", True)
    so_far = wait_until(lambda: client.responses.retrieve(response.id).output_text, what="some text")
    with pytest.raises(openai.BadRequestError, match="running"):
        respond(client, "go", previous_response_id=response.id)
    cancelled = client.responses.cancel(response.id)
    assert (cancelled.status, cancelled.output_text[: len(so_far)]) == ("cancelled", so_far)
    with pytest.raises(openai.APIError, match="cancelled"):
        list(client.responses.retrieve(response.id, stream=True))


def test_a_failure_never_looks_finished(client, scripted):
    *_, error, failed = streamed(scripted, ROUTE, input="[fail:3]")
    assert (error["type"], error["code"], failed["type"]) == ("error", "engine_error", "response.failed")
    stored = client.responses.retrieve(failed["response"]["id"])
    assert (stored.status, stored.error.code, len(stored.output_text)) == ("failed", "server_error", 3)
    assert stored.to_dict()["output"] == failed["response"]["output"]


def test_truncation_auto_fits_a_long_input(scripted):
    assert (
        post(scripted, ROUTE, input="x" * 9000, max_output_tokens=2, truncation="auto")["usage"]["total_tokens"] == 8192
    )


def test_another_owners_response_is_not_found(stack):
    mine, theirs = "my-key-0123456789abcdef", "their-key-0123456789abcdef"
    api = stack.api(models=MODEL, env={"TOKENSPOOL_API_KEYS": f"{mine},{theirs}"})
    with openai_client(api, mine) as owner, openai_client(api, theirs) as other:
        response = respond(owner, "go", background=True)
        for act in (
            other.responses.retrieve,
            other.responses.cancel,
            other.responses.delete,
            lambda some_id: respond(other, "go", previous_response_id=some_id),
            lambda some_id: respond(other, [{"type": "item_reference", "id": some_id}]),
        ):
            with pytest.raises(openai.NotFoundError):
                act(response.id)
        assert owner.responses.retrieve(response.id).status == "queued"
    unkeyed = api.http.post("/generate", json={"inputs": "go"})
    assert (unkeyed.status_code, type(unkeyed.json()["error"])) == (401, str)
