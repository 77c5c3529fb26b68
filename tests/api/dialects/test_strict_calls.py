"""Strict tools under `auto`, through real clients. A bias makes a model of random weights choose to call."""

import json
from typing import Literal

import pytest
from langchain_openai import ChatOpenAI
from openai import pydantic_function_tool
from pydantic import BaseModel, Field

from tests.api.dialects.clients import WEATHER, call_json, openai_client, say, user
from tests.support.processes import wait_until
from tests.support.stack import Stack
from tests.worker.engines.conformance.setups import setting_values
from tests.worker.engines.conformance.tiny_model import CALL_START_ID, write_tiny_model

BIAS = {"logit_bias": {CALL_START_ID: 100}}
OPTIONS = {"model": "tiny", "parallel_tool_calls": False, "extra_body": BIAS}


class Trip(BaseModel):
    """Books a trip."""

    city: Literal["Oslo", "Rome"]
    days: int = Field(ge=1, le=9)


class Tiny(BaseModel):
    """Does little."""

    sure: bool


@pytest.fixture(scope="module")
def api(tmp_path_factory):
    folder = tmp_path_factory.mktemp("strict")
    with Stack(folder) as stack:
        stack.worker(
            **setting_values("transformers", write_tiny_model(folder / "tiny", context=4096), served_name="tiny")
        )
        yield stack.api()


@pytest.fixture
def client(api):
    with openai_client(api) as client:
        yield client


def test_chat_parses_the_call_streamed_and_not(client):
    options = OPTIONS | {"messages": user("Go."), "tools": [pydantic_function_tool(Trip)], "seed": 3}
    with client.chat.completions.stream(**options) as stream:
        replies = [stream.get_final_completion(), client.chat.completions.parse(**options)]
    assert [(each.choices[0].finish_reason, each.choices[0].message.content or "") for each in replies] == [
        ("tool_calls", "")
    ] * 2
    [streamed], [whole] = (each.choices[0].message.tool_calls for each in replies)
    assert isinstance(whole.function.parsed_arguments, Trip)
    assert streamed.function.parsed_arguments == whole.function.parsed_arguments


def test_responses_parses_the_call_of_either_tool(client):
    tools = [pydantic_function_tool(Trip), pydantic_function_tool(Tiny)]
    with client.responses.stream(input="Go.", tools=tools, **OPTIONS) as stream:
        response = stream.get_final_response()
    [call] = response.output
    assert type(call.parsed_arguments).__name__ == call.name
    assert [tool.strict for tool in response.tools] == [True, True]


@pytest.mark.parametrize("responses", [False, True])
def test_langchain_binds_a_strict_tool(api, responses):
    options = {"max_retries": 0, "use_responses_api": responses, "extra_body": BIAS}
    model = ChatOpenAI(model="tiny", base_url=f"{api.url}/v1", api_key="unused", **options)
    [call] = model.bind_tools([Trip], strict=True, parallel_tool_calls=False).invoke("Go.").tool_calls
    assert (call["name"], Trip(**call["args"]).model_dump()) == ("Trip", call["args"])


def test_a_tool_that_is_not_strict_leaves_the_model_free(client):
    tool = {"type": "function", "function": {"name": "Trip", "parameters": Trip.model_json_schema(), "strict": False}}
    [choice] = client.chat.completions.create(messages=user("Go."), tools=[tool], max_tokens=40, **OPTIONS).choices
    assert (choice.finish_reason, choice.message.tool_calls) == ("length", None)


def test_preparing_a_call_stalls_no_other_job_and_a_cancel_then_frees_the_slot(stack):
    stack.worker(slots=2, reserved_slots=0)
    api = stack.api()
    tools = [{"type": "function", "function": WEATHER | {"strict": True}}]
    said = f"Wait.<tool_call>{call_json('Oslo')}"
    wrong = 'Wait.<tool_call>{"name": "unknown", "arguments": {}}'
    slow = api.submit(messages=user(f"[prepare:4]{say(wrong)}"), tools=tools)
    api.until(slow, lambda job: job["text"] == "Wait.")
    [call] = api.run(messages=user(say(said)), tools=tools)["result"]["choices"][0]["message"]["tool_calls"]
    assert json.loads(call["function"]["arguments"]) == {"city": "Oslo"}

    api.cancel(slow)
    others = [api.submit("[pace:0.05]", max_tokens=100) for _ in range(2)]
    wait_until(lambda: all(api.get(job)["status"] == "running" for job in others), what="both slots are free")
    assert [api.wait_job(job)["status"] for job in (slow, *others)] == ["cancelled", "completed", "completed"]
    assert api.get(slow)["text"] == "Wait."
