"""Custom tools, namespaces and hosted tools, on Responses and on chat."""

import itertools
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.api.dialects.clients import MODEL, WEATHER, WEATHER_TOOL, openai_client, post, say, streamed, user
from tests.support.stack import TOOL_MODEL
from tokenspool_api.dialects.openai.chat import ChatBody
from tokenspool_api.dialects.responses.body import ResponseBody
from tokenspool_api.dialects.tools import CustomInput
from tokenspool_shared.settings.limits import LimitSettings

PATCH = '*** Begin\n+print("é \\ 😀")\n*** End'
EDIT = {"type": "custom", "name": "edit", "description": "Edits a file."}
CHAT_EDIT = {"type": "custom", "custom": {"name": "edit", "description": "Edits a file."}}
FUNCTION = {"type": "function", **WEATHER, "strict": False}
GROUP = {"type": "namespace", "name": "mcp__maps__", "description": "Knows places.", "tools": [FUNCTION, EDIT]}
HOSTED = {"type": "web_search", "external_web_access": False}


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


async def request_of(kind, **body):
    return await kind.model_validate(body).to_request(LimitSettings())


def read_in_pieces(arguments, size):
    reader = CustomInput()
    return "".join(reader.feed(arguments[i : i + size]) for i in range(0, len(arguments), size)) + reader.finish()


@given(st.text(), st.booleans(), st.integers(1, 20))
def test_an_input_is_read_back_wherever_its_arguments_are_cut(text, escaped, size):
    assert read_in_pieces(json.dumps({"input": text, "more": "x"}, ensure_ascii=escaped), size) == text


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        ('{"patch": "a"}', "a"),
        ('{"why": "b", "input": "a"}', "a"),
        ('{"a": 1, "b": 2}', '{"a": 1, "b": 2}'),
        ("{}", ""),
        ('{"input": "cut \\ud83d\\ude', "cut "),
        ('{"input": "\\d\n\\ud83d\\n\\uZ"}', "\\d\n\ufffd\n\\uZ"),
    ],
)
def test_arguments_that_a_model_got_wrong_still_give_an_input(arguments, text):
    assert [read_in_pieces(arguments, size) for size in (1, 3, 100)] == [text] * 3


def test_each_type_streams_as_its_own_item(client):
    said = say(call("edit", input=PATCH) + call("mcp__maps__weather", city="Oslo") + call("mcp__maps__edit", x="y"))
    with client.responses.stream(model=MODEL, input=said, tools=[EDIT, GROUP, HOSTED]) as stream:
        events = list(stream)
    final = events[-1].response
    assert [(item.type, item.namespace, item.name) for item in final.output] == [
        ("custom_tool_call", None, "edit"),
        ("function_call", "mcp__maps__", "weather"),
        ("custom_tool_call", "mcp__maps__", "edit"),
    ]
    deltas = [event.delta for event in events if event.type == "response.custom_tool_call_input.delta"]
    assert (len(deltas) > 10, "".join(deltas)) == (True, PATCH + "y")
    assert [event.input for event in events if event.type == "response.custom_tool_call_input.done"] == [PATCH, "y"]
    stored = client.responses.retrieve(final.id)
    assert [stored.output[0].input, stored.output[1].arguments, stored.output[2].input] == [
        PATCH,
        '{"city": "Oslo"}',
        "y",
    ]
    assert [tool.type for tool in stored.tools] == ["custom", "namespace"]


def test_a_chain_references_and_replayed_items_give_one_prompt(client):
    def tokens(items, **options):
        return client.responses.input_tokens.count(input=items, tools=[GROUP], **options).input_tokens

    said = say(call("mcp__maps__edit", input="a\nb") + call("mcp__maps__weather", city="Oslo"))
    first = client.responses.create(input=said, tools=[GROUP])
    results = [{"type": f"{item.type}_output", "call_id": item.call_id, "output": None} for item in first.output]
    searched = {"type": "web_search_call", "id": "ws_1", "status": "completed", "action": {"type": "search"}}
    replayed = [*user(said), searched, *first.output, *results]
    assert (
        tokens(results, previous_response_id=first.id)
        == tokens([*user(said), *({"id": item.id} for item in first.output), *results])
        == tokens(replayed)
        == client.responses.create(input=replayed, tools=[GROUP], max_output_tokens=1).usage.input_tokens
    )


@pytest.mark.parametrize(
    ("choice", "shown", "forced"),
    [
        ({"type": "custom", "name": "edit"}, 3, "edit"),
        ({"type": "function", "name": "weather"}, 3, "mcp__maps__weather"),
        ({"type": "allowed_tools", "mode": "required", "tools": [HOSTED, GROUP | {"tools": []}]}, 2, None),
    ],
)
async def test_a_choice_finds_a_tool_of_any_type(choice, shown, forced):
    request = await request_of(ResponseBody, input="a", tools=[EDIT, GROUP, HOSTED], tool_choice=choice)
    assert (request.tool_choice, len(request.tools), request.forced_tool) == ("required", shown, forced)


async def test_the_model_is_told_of_a_namespace_a_grammar_and_added_tools():
    lark = EDIT | {"format": {"type": "grammar", "syntax": "lark", "definition": 'start: "go"'}}
    items = [{"type": "additional_tools", "role": "developer", "tools": [GROUP]}, *user("a")]
    request = await request_of(ResponseBody, input=items, tools=[lark])
    edit, *group = request.tools
    assert request.unenforced == {"lark"}
    assert 'start: "go"' in edit.parameters["properties"]["input"]["description"]
    assert ["Knows places." in tool.description for tool in group] == [True, False]


def test_a_hosted_tool_changes_nothing(scripted):
    for route, body in [
        ("/v1/responses", {"input": say("a"), "tools": [FUNCTION]}),
        ("/v1/chat/completions", {"messages": user(say("a")), "tools": [WEATHER_TOOL]}),
    ]:
        beside = body | {"tools": [HOSTED, *body["tools"]]}
        assert post(scripted, route, **beside)["usage"] == post(scripted, route, **body)["usage"]


def test_chat_returns_and_streams_a_custom_call(client, scripted):
    said = say(call("edit", input=PATCH) + call("weather", city="Oslo") + call("edit", x="y"))
    body = {"model": MODEL, "messages": user(said), "tools": [CHAT_EDIT, WEATHER_TOOL]}
    calls = client.chat.completions.create(**body).choices[0].message.tool_calls
    texts = [calls[0].custom.input, calls[1].function.arguments, calls[2].custom.input]
    assert texts == [PATCH, '{"city": "Oslo"}', "y"]
    chunks = streamed(scripted, "/v1/chat/completions", **body)[:-1]
    deltas = [delta for chunk in chunks for delta in chunk["choices"][0]["delta"].get("tool_calls", ())]
    assert [delta["type"] for delta in deltas if "id" in delta] == ["custom", "function", "custom"]
    assert texts == [
        "".join(each["custom"]["input"] if "custom" in each else each["function"]["arguments"] for each in same)
        for _, same in itertools.groupby(deltas, lambda delta: delta["index"])
    ]


async def test_chat_and_responses_replay_a_custom_call_alike():
    called = {"id": "a", "type": "custom", "custom": {"name": "edit", "input": PATCH}}
    chat = await request_of(
        ChatBody, messages=[{"role": "assistant", "tool_calls": [called]}, *user("a")], tools=[CHAT_EDIT]
    )
    item = {"type": "custom_tool_call", "call_id": "a", "name": "edit", "input": PATCH}
    response = await request_of(ResponseBody, input=[item, *user("a")], tools=[EDIT])
    assert (chat.messages, chat.tools) == (response.messages, response.tools)
    assert json.loads(chat.messages[0].tool_calls[0].arguments) == {"input": PATCH}


def test_a_custom_call_goes_on_through_a_killed_worker(stack):
    first, api = stack.worker(wait=False), stack.api()
    first.wait_ready()
    with openai_client(api) as client:
        said = "[pace:0.01]" + say(call("edit", input=PATCH * 4))
        events = client.responses.create(model=MODEL, input=said, tools=[EDIT], stream=True)
        deltas = (event.delta for event in events if event.type == "response.custom_tool_call_input.delta")
        early = next(deltas)
        first.kill()
        stack.worker(wait=False)
        assert early + "".join(deltas) == PATCH * 4
    assert api.http.get("/v1/jobs").json()["data"][0]["attempt"] == 2


def test_a_real_model_calls_a_custom_tool_in_a_namespace_and_keeps_to_its_regex(tool_model):
    grammar = {"type": "grammar", "syntax": "regex", "definition": "[A-Z]{3}-[0-9]{2}"}
    order = {"type": "custom", "name": "find_order", "description": "Finds an order by its code.", "format": grammar}
    tools = [{"type": "namespace", "name": "shop", "description": "The shop.", "tools": [order]}, HOSTED]
    with openai_client(tool_model) as client:
        [found] = client.responses.create(model=TOOL_MODEL, input="Find the order ABC-12.", tools=tools).output
    assert (found.type, found.namespace, found.name, found.input) == (
        "custom_tool_call",
        "shop",
        "find_order",
        "ABC-12",
    )
