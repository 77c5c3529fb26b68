"""Constraints and agent frameworks, on a real model that calls tools."""

import json

import agents
import pydantic_ai
import pytest
from openai import AsyncOpenAI
from pydantic import BaseModel
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

from tests.api.dialects.clients import openai_client, user
from tests.support.stack import TOOL_MODEL

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
QUESTION = "Weather in Paris?"


class Report(BaseModel):
    city: str
    celsius: int


def tool(parameters=CITY, **fields):
    function = {"name": "get_weather", "description": "Gives a city's weather.", "parameters": parameters}
    return {"type": "function", "function": function | fields}


def ask(api, **options):
    with openai_client(api) as client:
        reply = client.chat.completions.create(model=TOOL_MODEL, messages=user(QUESTION), max_tokens=120, **options)
    [choice] = reply.choices
    assert (choice.finish_reason, choice.message.content or "") == ("tool_calls", "")
    return [(call.function.name, call.function.arguments) for call in choice.message.tool_calls]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"tools": [tool(strict=True)]},
        {"tool_choice": "required"},
        {"tool_choice": {"type": "function", "function": {"name": "get_weather"}}},
        {
            "response_format": {
                "type": "json_schema",
                "json_schema": {"name": "r", "schema": Report.model_json_schema()},
            }
        },
    ],
    ids=["free", "strict", "required", "named", "typed"],
)
def test_a_constraint_does_not_change_a_valid_call(tool_model, options):
    assert ask(tool_model, **{"tools": [tool()]} | options) == [("get_weather", '{"city": "Paris"}')]


def test_a_call_that_a_grammar_must_correct_still_ends_where_the_model_would(tool_model):
    lowered = CITY | {"properties": {"city": {"type": "string", "pattern": "^[a-z][a-zA-Z, ]*$"}}}
    [(name, arguments)] = ask(tool_model, tools=[tool(lowered, strict=True)])
    assert (name, json.loads(arguments)) == ("get_weather", {"city": "paris"})


@pytest.fixture
async def sdk(tool_model):
    async with AsyncOpenAI(base_url=f"{tool_model.url}/v1", api_key="unused", max_retries=0) as client:
        yield client


@pytest.fixture
def weather():
    def get_weather(city: str) -> str:
        """Gives a city's weather."""
        get_weather.cities.append(city)
        return "It is 17 degrees Celsius."

    get_weather.cities = []
    return get_weather


@pytest.mark.parametrize("route", [agents.OpenAIResponsesModel, agents.OpenAIChatCompletionsModel])
async def test_the_agents_sdk_finishes_a_tool_loop_with_a_typed_output(sdk, weather, route):
    agents.set_tracing_disabled(True)
    agent = agents.Agent("a", model=route(TOOL_MODEL, sdk), tools=[agents.function_tool(weather)], output_type=Report)
    result = await agents.Runner.run(agent, QUESTION)
    assert (weather.cities, result.final_output) == (["Paris"], Report(city="Paris", celsius=17))


async def test_pydantic_ai_finishes_a_tool_loop_with_a_typed_output(sdk, weather):
    model = OpenAIChatModel(TOOL_MODEL, provider=OpenAIProvider(openai_client=sdk))
    result = await pydantic_ai.Agent(model, tools=[weather], output_type=Report).run(QUESTION)
    assert (weather.cities, result.output) == (["Paris"], Report(city="Paris", celsius=17))
