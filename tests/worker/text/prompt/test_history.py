"""Histories as clients send them, on every chat template in `trl`."""

import json
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download

from tests.worker.text.scripts import HELLO, PieceTokenizer, make_job
from tests.worker.text.templates import ALL, TOOLS, job_for, tokenizer_for


def say(role, content, **fields):
    return {"role": role, "content": content, **fields}


def call(call_id, city):
    return {"id": call_id, "name": "weather", "arguments": json.dumps({"city": city})}


def result(call_id, content):
    return say("tool", content, tool_call_id=call_id)


ASKED = [
    say("user", "Ask1"),
    say("assistant", "Look1", reasoning="Hm", tool_calls=[call("a", "Bergen"), call("b", "Quito")]),
]
ANSWERED = [*ASKED, result("a", "Rain1"), result("b", "Sun1")]
HISTORIES = {
    "system": [say("system", "Rule1"), say("user", "Ask1")],
    "systems": [say("system", "Rule1"), say("system", "Rule2"), say("user", "Ask1")],
    "later system": [say("user", "Ask1"), say("assistant", "Say1"), say("system", "Rule1"), say("user", "Ask2")],
    "last system": [say("system", "Rule1"), say("user", "Ask1"), say("system", "Rule2")],
    "system alone": [say("system", "Rule1")],
    "users": [say("user", "Ask1"), say("user", "Ask2")],
    "assistants": [say("user", "Ask1"), say("assistant", "Say1"), say("assistant", "Say2"), say("user", "Ask2")],
    "greeting": [say("system", "Rule1"), say("assistant", "Say1"), say("user", "Ask1")],
    "empty": [say("user", "Ask1"), say("assistant", ""), say("user", "Ask2")],
    "thought": [say("user", "Ask1"), say("assistant", "Say1", reasoning="Hm"), say("user", "Ask2")],
    "results": ANSWERED,
    "user after results": [*ANSWERED, say("user", "Ask2")],
    "round": [say("system", "Rule1"), *ANSWERED, say("assistant", "Say1"), say("user", "Ask2")],
    "lost call": [say("user", "Ask1"), result("z", "Rain1"), say("user", "Ask2")],
}


@pytest.mark.parametrize("name", ALL)
def test_every_template_shows_all_of_every_history(name):
    for kind, messages in HISTORIES.items():
        texts = [each["content"] for each in messages]
        texts += [json.loads(c["arguments"])["city"] for each in messages for c in each.get("tool_calls", ())]
        for tools in (TOOLS, []):
            prompt = job_for(name, special=False, messages=messages, tools=tools).prompt
            assert [text for text in texts if text not in prompt] == [], kind
            assert ("Today's weather." in prompt) == bool(tools), kind


@pytest.mark.parametrize("kind", ["systems", "later system", "users", "greeting", "thought"])
def test_a_history_that_the_template_takes_is_not_changed(kind):
    messages = [say(each["role"], each["content"]) for each in HISTORIES[kind]]
    assert job_for("qwen2_5", messages=messages, tools=[]).prompt == tokenizer_for("qwen2_5").render_chat(messages, {})


@pytest.mark.parametrize("name", ["qwen3_5_think", "gptoss", "gemma4_v5", "glm5_1", "mistral_large_4"])
def test_a_thought_in_a_tool_loop_goes_where_the_template_wants_it(name):
    messages = [*HELLO, say("assistant", "", reasoning="Mull1", tool_calls=[call("a", "Oslo")]), result("a", "Rain")]
    job = job_for(name, messages=messages)
    assert job.plan.format.thought_open + "Mull1" in job.prompt


def test_a_template_that_takes_one_call_a_turn_gets_each_with_its_result():
    prompt = job_for("gptoss", messages=ANSWERED).prompt
    places = [prompt.index(text) for text in ("Bergen", "Rain1", "Quito", "Sun1")]
    assert (places, "<tool_call>" in prompt) == (sorted(places), False)


def test_a_template_that_knows_no_tools_gets_them_as_text():
    prompt = make_job(tools=TOOLS, messages=[say("system", "Be brief."), *ANSWERED]).prompt
    assert prompt.startswith('<system>Be brief.\n\nYou have these tools:\n<tools>\n{"name": "weather", "description"')
    assert prompt.endswith(
        '<assistant>Look1\n<tool_call>\n{"name": "weather", "arguments": {"city": "Bergen"}}\n</tool_call>\n'
        '<tool_call>\n{"name": "weather", "arguments": {"city": "Quito"}}\n</tool_call>\n'
        "<user><tool_response>\nRain1\n</tool_response>\n<tool_response>\nSun1\n</tool_response>\n<assistant>"
    )


def test_a_template_that_shows_calls_and_lists_no_tools_has_them_described_in_its_own_format():
    assert "<｜tool▁call▁begin｜>tool_name<｜tool▁sep｜>" in job_for("deepseekv3_v5").prompt


def test_a_template_with_no_system_role_gets_the_tools_in_the_first_turn():
    template = "{% for m in messages %}{{ raise_exception('No') if m.role == 'system' else m.content }}{% endfor %}"
    prompt = make_job(PieceTokenizer(template=template), tools=TOOLS).prompt
    assert prompt.startswith("You have these tools")
    assert prompt.endswith("\n\nHello")


@pytest.mark.parametrize("name", ["smollm2", "qwen3_coder"])
@pytest.mark.parametrize("arguments", ["{broken", '"\\ud800"', "[" * 1000 + "]" * 1000], ids=["cut", "lone", "deep"])
def test_earlier_arguments_that_cannot_be_read_stay_text(name, arguments):
    reply = say("assistant", "", tool_calls=[{"id": "a", "name": "time", "arguments": arguments}])
    assert json.dumps(arguments) in job_for(name, messages=[*HELLO, reply]).prompt


def test_smollm3_lists_the_tools_itself_and_keeps_earlier_calls():
    template = Path(hf_hub_download("HuggingFaceTB/SmolLM3-3B", "chat_template.jinja")).read_text(encoding="utf-8")
    prompt = make_job(PieceTokenizer(template=template), tools=TOOLS, messages=ANSWERED).prompt
    assert [text in prompt for text in ("Today", "Bergen", "Quito", "Sun1", "You have these")] == [True] * 4 + [False]
