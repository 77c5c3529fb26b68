"""Each value in an agent's request, however deep, is replaced in turn by values of other types."""

import pytest

from tests.api.dialects.clients import WEATHER, post, say, tagged_call, user

ODD_VALUES = (None, "", "x", -1, 2**63, [], [[]], {}, {"type": []})
SAID = say("<think>Hm.</think>Look" + tagged_call("Oslo"))
GRAMMAR = {"syntax": "regex", "definition": "a"}
FORMAT = {"type": "json_schema", "name": "x", "schema": {"type": "object"}}


def responses_body(api):
    earlier = post(api, "/v1/responses", input=SAID, tools=[WEATHER])
    custom = {"type": "custom", "name": "edit", "format": {"type": "grammar", **GRAMMAR}}
    return {
        "previous_response_id": earlier["id"],
        "input": [
            {"type": "item_reference", "id": earlier["output"][-1]["id"]},
            {"type": "function_call_output", "call_id": "a", "output": [{"type": "input_text", "text": "a"}]},
            {"type": "reasoning", "summary": [{"type": "summary_text", "text": "a"}]},
            {"type": "custom_tool_call", "call_id": "b", "name": "edit", "namespace": "files", "input": "a"},
            {"type": "additional_tools", "tools": [{"name": "f"}]},
        ],
        "tools": [{"type": "namespace", "name": "files", "description": "a", "tools": [custom]}, {"type": "mcp"}],
        "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "namespace", "name": "files"}]},
        "text": {"format": FORMAT},
        "reasoning": {"effort": "low", "summary": "auto"},
        "max_output_tokens": 2,
    }


def chat_body(_):
    calls = [{"id": "a", "type": "custom", "custom": {"name": "edit", "input": "a"}}, {"function": {"name": "f"}}]
    thought = {"type": "thinking", "thinking": "a"}
    return {
        "messages": [*user("a"), {"role": "assistant", "content": [thought], "tool_calls": calls}, {"role": "tool"}],
        "tools": [{"type": "custom", "custom": {"name": "edit", "format": {"type": "grammar", "grammar": GRAMMAR}}}],
        "tool_choice": {"type": "custom", "custom": {"name": "edit"}},
        "max_tokens": 2,
    }


def messages_body(_):
    answer = [{"type": "thinking", "thinking": "a"}, {"type": "tool_use", "id": "a", "name": "f", "input": {}}]
    result = {"type": "tool_result", "tool_use_id": "a", "is_error": True, "content": [{"type": "text", "text": "a"}]}
    return {
        "system": [{"type": "text", "text": "a"}],
        "messages": [*user("a"), {"role": "assistant", "content": answer}, *user([result])],
        "tools": [{"name": "f", "input_schema": {"type": "object"}}],
        "tool_choice": {"type": "tool", "name": "f"},
        "thinking": {"type": "adaptive"},
        "stop_sequences": ["z"],
        "max_tokens": 2,
    }


def mutations(value):
    if isinstance(value, dict):
        for name, item in value.items():
            yield from (value | {name: odd} for odd in (*ODD_VALUES, *mutations(item)))
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from ([*value[:index], odd, *value[index + 1 :]] for odd in (*ODD_VALUES, *mutations(item)))


@pytest.mark.parametrize(
    ("route", "make_body"),
    [("/v1/responses", responses_body), ("/v1/chat/completions", chat_body), ("/v1/messages", messages_body)],
)
def test_no_mutated_request_gets_a_server_error(scripted, route, make_body):
    body = make_body(scripted)
    post(scripted, route, **body)
    for number, mutated in enumerate(mutations(body)):
        # Without a limit, the scripted model would fill its context.
        ending = {"stream": number % 2 == 0, "stop_token_ids": list(range(128))}
        reply = scripted.http.post(route, json=mutated | ending)
        assert reply.status_code < 500, (mutated, reply.text)
        assert "server_error" not in reply.text, (mutated, reply.text)
