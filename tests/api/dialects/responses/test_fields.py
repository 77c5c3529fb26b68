"""A response has every field of the Open Responses specification, with the values in force."""

from importlib.resources import files

import pytest
from llm_comply.schema import SpecLoader

from tests.api.dialects.clients import MODEL, WEATHER, post, say, streamed, tagged_call, user
from tests.support.fleet import ADMIN_KEY

ROUTE = "/v1/responses"
SAMPLING = ("temperature", "top_p", "presence_penalty", "frequency_penalty")
HINTS = {
    "reasoning": {"summary": "detailed", "generate_summary": "concise", "context": "all_turns"},
    "text": {"verbosity": "low"},
    "context_management": [{"type": "compaction", "compact_threshold": 1000}],
    "include": ["reasoning.encrypted_content"],
    "max_tool_calls": 3,
    "safety_identifier": "ann",
    "prompt_cache_key": "thread",
}


@pytest.mark.parametrize(
    "body",
    [
        {"input": say("Look" + tagged_call("Oslo")), "tools": [WEATHER], **HINTS},
        {"input": "go", "max_output_tokens": 2, "background": True},
        {"input": "[fail:2]"},
    ],
)
def test_a_response_follows_the_specification_in_every_state(scripted, body):
    spec = SpecLoader(str(files("llm_comply.specs") / "openresponses.json"))
    events = streamed(scripted, ROUTE, **body)
    stored = scripted.http.get(f"{ROUTE}/{events[0]['response']['id']}").json()
    for response in (stored, *(event["response"] for event in events if "response" in event)):
        assert spec.validate(response, "ResponseResource") == []
        assert (response["completed_at"] is not None) == (response["status"] == "completed")
    assert [error for event in events for error in spec.validate_sse_event(event["type"], event)] == []


def test_hints_are_repeated_and_change_nothing(scripted):
    body = {"input": "go", "max_output_tokens": 9, "seed": 1}
    bare, hinted = post(scripted, ROUTE, **body), post(scripted, ROUTE, **body, **HINTS)
    assert (hinted["output"][0]["content"], hinted["usage"]) == (bare["output"][0]["content"], bare["usage"])
    assert (hinted["reasoning"], hinted["text"]["verbosity"]) == ({"effort": None, "summary": "detailed"}, "low")
    assert [hinted[name] for name in ("max_tool_calls", "safety_identifier", "prompt_cache_key")] == [
        3,
        "ann",
        "thread",
    ]


@pytest.mark.parametrize(
    ("asked", "tier"),
    [({"service_tier": "auto"}, "default"), ({"service_tier": "fast"}, "priority"), ({"priority": "batch"}, "flex")],
)
def test_the_service_tier_is_the_one_that_served(scripted, asked, tier):
    assert post(scripted, ROUTE, input=say("a"), **asked)["service_tier"] == tier


def test_sampling_is_the_requests_or_the_models_default_or_neutral(stack):
    def sampling(**body):
        response = post(api, ROUTE, input=user("go"), background=True, **body)
        return [response[name] for name in (*SAMPLING, "max_output_tokens")]

    api = stack.api(models=MODEL, key=ADMIN_KEY, env={"TOKENSPOOL_ADMIN_KEY": ADMIN_KEY})
    assert sampling() == [1, 1, 0, 0, None]
    defaults = {"temperature": 0.3, "top_p": 0.9, "max_tokens": 50}
    api.http.patch(f"/admin/models/{MODEL}/config", json={"defaults": defaults}).raise_for_status()
    assert sampling(temperature=0, presence_penalty=0.5) == [0, 0.9, 0.5, 0, 50]
