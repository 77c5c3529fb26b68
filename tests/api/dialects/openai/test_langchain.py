import pytest
from langchain_core.messages import HumanMessage, ToolMessage
from langchain_openai import ChatOpenAI
from pydantic import BaseModel

from tests.api.dialects.clients import MODEL, WEATHER_TOOL, call_json, say, tagged_call


class City(BaseModel):
    """A city."""

    city: str


@pytest.fixture(params=[False, True], ids=["chat", "responses"])
def model(request, scripted):
    options = {"max_retries": 0, "stream_usage": True, "use_responses_api": request.param}
    return ChatOpenAI(model=MODEL, base_url=f"{scripted.url}/v1", api_key="unused", **options)


def test_it_invokes_and_streams(model):
    reply = model.invoke([("system", "Be brief."), ("human", say("Hi é"))])
    first, *rest = model.stream(say("Hi é"))
    joined = sum(rest, first)
    assert reply.text == joined.text == "Hi é"
    assert reply.usage_metadata["output_tokens"] == joined.usage_metadata["output_tokens"] == 6


def test_it_calls_a_tool_and_sends_back_the_result(model):
    model = model.bind_tools([WEATHER_TOOL])
    first, *rest = model.stream(say(tagged_call("Oslo")))
    reply = sum(rest, first)
    [call] = reply.tool_calls
    assert (call["name"], call["args"]) == ("weather", {"city": "Oslo"})
    result = ToolMessage(say("Cold."), tool_call_id=call["id"])
    assert model.invoke([HumanMessage("Weather?"), reply, result]).text == "Cold."


@pytest.mark.parametrize(
    ("method", "said"),
    [
        ("json_schema", '{"city": "Oslo"}'),
        ("json_mode", '{"city": "Oslo"}'),
        ("function_calling", call_json("Oslo", "City")),
    ],
)
def test_each_way_to_structured_output_works(model, method, said):
    assert model.with_structured_output(City, method=method).invoke(say(said)) == City(city="Oslo")
