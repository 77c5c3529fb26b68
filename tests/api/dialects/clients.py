"""What the protocol tests share: prompts for the scripted engine, and ways to call an API."""

import json

from anthropic import Anthropic
from openai import OpenAI

from tests.support.stack import parse_events

MODEL = "scripted"
WEATHER = {
    "name": "weather",
    "description": "The weather in a city.",
    "parameters": {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
}
WEATHER_TOOL = {"type": "function", "function": WEATHER}


def openai_client(api, key="unused"):
    """It checks every reply against the package's own types."""
    return OpenAI(base_url=f"{api.url}/v1", api_key=key, max_retries=0, _strict_response_validation=True)


def anthropic_client(api, key="unused"):
    """It checks every reply against the package's own types. With a timeout, it takes any `max_tokens` unstreamed."""
    return Anthropic(base_url=api.url, api_key=key, max_retries=0, timeout=200, _strict_response_validation=True)


def say(text):
    return f"[say:{text}]"


def user(content):
    return [{"role": "user", "content": content}]


def call_json(city, name="weather"):
    return json.dumps({"name": name, "arguments": {"city": city}})


def tagged_call(city):
    return f"<tool_call>\n{call_json(city)}\n</tool_call>"


def post(api, route, **body):
    response = api.http.post(route, json=body)
    assert response.status_code == 200, response.text
    return response.json()


def streamed(api, route, **body):
    """The data of each event."""
    with api.http.stream("POST", route, json=body | {"stream": True}) as response:
        assert response.status_code == 200, response.read()
        return [event.data for event in parse_events(response.iter_lines())]


def prompt_seen(api, route, **body):
    """How many bytes the scripted model read."""
    usage = post(api, route, **body)["usage"]
    return usage.get("prompt_tokens") or usage["input_tokens"]
