"""Anthropic's SDK, against a real model."""

import pydantic
import pytest
from anthropic import beta_tool

from tests.api.dialects.clients import anthropic_client, user
from tests.support.stack import TOOL_MODEL


@pytest.fixture
def client(tool_model):
    with anthropic_client(tool_model) as client:
        yield client


def test_the_sdks_tool_loop_runs_a_tool_and_ends(client):
    cities = []

    @beta_tool
    def get_temperature(city: str) -> str:
        """Get the current temperature in a city."""
        cities.append(city)
        return "17 degrees"

    question = user("What is the temperature in Oslo?")
    options = {"model": TOOL_MODEL, "max_tokens": 60, "max_iterations": 3, "stream": True}
    last = client.beta.messages.tool_runner(messages=question, tools=[get_temperature], **options).until_done()
    assert (cities, last.stop_reason) == (["Oslo"], "end_turn")
    assert "17" in last.content[0].text


def test_a_typed_output_parses(client):
    class Capital(pydantic.BaseModel):
        city: str

    question = user("Which city is the capital of France?")
    message = client.messages.parse(model=TOOL_MODEL, messages=question, max_tokens=30, output_format=Capital)
    assert message.parsed_output == Capital(city="Paris")


def test_the_answer_continues_a_prefill(client):
    messages = [*user("Give the capital of France as JSON."), {"role": "assistant", "content": '{"capital":'}]
    message = client.messages.create(model=TOOL_MODEL, messages=messages, max_tokens=20, stop_sequences=["}"])
    assert (message.content[0].text.strip(), message.stop_sequence) == ('"Paris"', "}")


def test_an_agents_turns_come_from_the_prefix_cache(client):
    """As Claude Code sends them: the first system block changes, and so does the form of the turns sent before."""

    def marked(text):
        return [{"type": "text", "text": text, "cache_control": {"type": "ephemeral"}}]

    def ask(number, messages):
        body = {
            "model": TOOL_MODEL,
            "system": marked(f"x-anthropic-billing-header: cch={number};") + marked("You are a careful agent."),
            "messages": messages,
            "tools": [{"name": "Read", "description": "Read a file.", "input_schema": schema}],
            "thinking": {"type": "adaptive"},
        }
        with client.beta.messages.stream(max_tokens=40, **body) as stream:
            message = stream.get_final_message()
        length = client.beta.messages.count_tokens(**body).input_tokens
        assert message.usage.input_tokens + message.usage.cache_read_input_tokens == length
        return message, length

    schema = {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]}
    task, setting = user("Read the file /src/note.txt."), "The working directory is /src."
    first, length = ask(1, [*task, {"role": "system", "content": marked(setting)}])
    result = {"type": "tool_result", "tool_use_id": first.content[-1].id, "content": marked("Buy milk.")}
    history = [*task, {"role": "system", "content": setting}, {"role": "assistant", "content": first.content}]
    second, _ = ask(2, [*history, *user([result])])
    # The cache holds whole pages of 16 tokens. Here it has the first answer too.
    assert second.usage.cache_read_input_tokens > length + first.usage.output_tokens - 2 * 16
