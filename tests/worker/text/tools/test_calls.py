"""Calls as models really write them, which is not always as their templates do."""

import json

import pytest

from tests.worker.text.scripts import make_job, refusal_of, settled
from tests.worker.text.templates import FAMILIES, TOOLS, calls_of, job_for, own_turn
from tokenspool_worker.text.output.cursor import Cursor

OSLO = '{"city": "Oslo"}'
CALL = f'{{"name": "weather", "arguments": {OSLO}}}'
LLAMA_CALL = CALL.replace("arguments", "parameters")
TIME = '{"name": "time", "arguments": {}}'
ONE = [("weather", {"city": "Oslo"})]
BOTH = [*ONE, ("time", {})]
FUNCTION = "<function=weather>\n<parameter=city>\nOslo\n</parameter>\n</function>"


def said(name, text, **fields):
    job = job_for(name, **fields)
    return settled(job, job.tokenizer.encode(text))


@pytest.mark.parametrize(
    ("name", "output", "text", "calls"),
    [
        ("qwen2_5", f"\n<tool_call>{CALL}</tool_call>\n<tool_call>{TIME}</tool_call>\n", "", BOTH),
        ("qwen2_5", f"Wait. <tool_call>{CALL}</tool_call>\nDone <b>", "Wait. Done <b>", ONE),
        ("qwen2_5", f'<tool_call>{{"arguments": {OSLO}, "name": "weather"}}', "", ONE),
        ("qwen2_5", f'<tool_call>{{"name": "weather", "arguments": {json.dumps(OSLO)}}}', "", ONE),
        ("qwen2_5", f"<tool_call>{CALL[:-1]}\n</tool_call>", "", ONE),
        ("qwen2_5", f"<tool_call>{CALL[:-2]}\n</tool_call>", "", ONE),
        ("qwen2_5", "<tool_call>{'name': 'weather', 'arguments': {'city': 'Oslo',}}</tool_call>", "", ONE),
        ("qwen2_5", f"<tool_call>\n{CALL}}}\n</tool_call>", "", ONE),
        ("qwen2_5", f"<tool_call>\n{{{CALL}}}\n</tool_call>", "", ONE),
        ("qwen2_5", f'<tool_call>{{"type": "function", "function": {CALL}}}</tool_call>', "", ONE),
        ("qwen2_5", f'{{"type": "function", "function": {CALL}}}', "", ONE),
        ("qwen2_5", f"<tool_call>{CALL.replace('arguments', 'args')}</tool_call>", "", ONE),
        ("qwen2_5", '<tool_call>{"name": "weather", "id": 1, "city": "Oslo"}</tool_call>', "", ONE),
        ("qwen2_5", '<tool_call>{"name": "weather", "arguments": ["Oslo"]}</tool_call>', "", [("weather", ["Oslo"])]),
        ("qwen2_5", f"```json\n{CALL}\n```\n```py\nx\n```", "```py\nx\n```", ONE),
        ("qwen2_5", '<tool_call>{"name": "time"}</tool_call>', "", BOTH[1:]),
        ("qwen2_5", '<tool_call>{"name": "time", "arguments": null}</tool_call>', "", BOTH[1:]),
        ("qwen2_5", '<tool_call>{"name": "unknown", "arguments": {}}</tool_call>', "", [("unknown", {})]),
        ("qwen2_5", f"{CALL}\n</tool_call>", "", ONE),
        ("qwen2_5", f"I will look.\n\n```json\n{CALL}\n```\n```json\n{TIME}\n```", "I will look.", BOTH),
        ("qwen2_5", f"<tool_call>\n```\n[{CALL}, {TIME}]\n```\n</tool_call>", "", BOTH),
        ("llama3_1", f'<|python_tag|>{{"type": "function", {LLAMA_CALL[1:]}; {TIME}', "", BOTH),
        ("llama3_1", '[weather(city="Oslo"), time()]', "", BOTH),
        ("mistral_large_4", f'[TOOL_CALLS] [{CALL[:-1]}, "id": "a1b2c3d4e"}}, {TIME}]', "", BOTH),
        ("mistral_large_4", f"Sure.[TOOL_CALLS]weather[ARGS]{OSLO}[TOOL_CALLS]time{{}}", "Sure.", BOTH),
        ("mistral_large_4", f"weather[ARGS]{OSLO}", "", ONE),
        ("qwen3_coder", f"Let me see.\n{FUNCTION}\n</tool_call>", "Let me see.", ONE),
        ("qwen3_coder", "<tool_call><function=weather><parameter=city>Oslo</parameter></function>", "", ONE),
        ("qwen3_coder", "<tool_call>\n<function=weather>\n<parameter=city>\nOslo\n</function>\n</tool_call>", "", ONE),
        ("qwen3_coder", "<tool_call>\n<function=weather>\n<parameter=city>\nOslo\n</parameter>", "", ONE),
        ("qwen3_coder", f"<tool_call>\n<function=weather>\n{OSLO}\n</function>\n</tool_call>", "", ONE),
        ("glm4moe", "Hm.\nweather\n<arg_key>city</arg_key>\n<arg_value>Oslo</arg_value>\n</tool_call>", "Hm.", ONE),
        ("gemma4", 'call:weather{city:<|"|>Oslo<|"|>}', "", ONE),
        ("gemma4", '<|tool_call>call:weather{"city": "Oslo"}<tool_call|>', "", ONE),
        ("olmo3_instruct", "weather(city='Oslo')\ntime()", "", BOTH),
        ("lfm2", '[weather(city="Oslo")]', "", ONE),
        ("smollm2", f"<tool_call>\n{CALL}\n</tool_call>", "", ONE),
    ],
)
def test_a_call_that_strays_from_the_template_is_read(name, output, text, calls):
    choice = said(name, output)
    assert (choice.text, calls_of(choice), choice.finish_reason) == (text, calls, "tool_calls")
    assert len({call.id for call in choice.tool_calls}) == len(calls)


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("output", [CALL, f"```json\n{CALL}\n```", f"<tool_call>\n{CALL}\n</tool_call>"])
def test_bare_and_fenced_json_is_a_call_on_every_model(name, output):
    job = job_for(name)
    choice = job.run(job.tokenizer.encode(output))[1]
    assert (choice.text, choice.reasoning, calls_of(choice)) == ("", None, ONE)


@pytest.mark.parametrize("name", ["qwen3_5_think", "glm5_1", "deepseekv4_1_flash", "gemma4_v5", "mistral_large_4"])
def test_a_call_may_end_a_thought_that_was_never_closed(name):
    job = job_for(name, template_kwargs={"enable_thinking": True})
    text = own_turn(name, job, thought="Hm", calls=BOTH).replace(job.plan.format.thought_close.strip(), "")
    choice = settled(job, job.tokenizer.encode(text))
    assert (choice.reasoning, choice.text, calls_of(choice), choice.finish_reason) == ("Hm", "", BOTH, "tool_calls")


def test_a_call_that_the_model_only_thinks_of_is_none():
    choice = said("qwen3", f"<think><tool_call>{TIME}</think>\n<tool_call>{CALL}", special=False)
    assert (choice.reasoning, calls_of(choice)) == (f"<tool_call>{TIME}", ONE)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("qwen2_5", "a <tool_call> is a tag, and so is <tool"),
        ("qwen2_5", "<tool_call>{not json}</tool_call>"),
        ("qwen2_5", "Code:\n```json\n{}\n```\n\n"),
        ("glm4moe", "a <tool_call> is a tag"),
        ("llama3_1", '{"name": "Bob", "parameters": {}}'),
        ("llama3_1", '{"name": "weather"}'),
        ("llama3_1", ' [{"city": 1}]'),
        ("mistral_large_4", "[1] [TOOL] [2]"),
        ("olmo3_instruct", "time() gives the hour.\nweather(city='Oslo') gives the rest."),
    ],
)
def test_what_is_no_call_stays_text(name, text):
    choice = said(name, text, special=False)
    assert (choice.text, choice.tool_calls, choice.finish_reason) == (text, [], "stop")


def test_a_special_token_is_never_part_of_an_answer():
    assert said("gemma4", "Yes<tool_call|>, <channel|>it is.").text == "Yes, it is."


@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        ({"type": "string"}, "01310", "01310"),
        ({"type": "string"}, "true", "true"),
        ({"type": "string"}, "a</parameter>b\n</function>c", "a</parameter>b\n</function>c"),
        ({"type": "integer"}, "007", "007"),
        ({"type": "integer"}, "many", "many"),
        ({"type": "integer"}, "2.5", "2.5"),
        ({"type": "integer"}, " 7 ", 7),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "boolean"}, "True", True),
        ({"type": "array"}, "[a, b]", "[a, b]"),
        ({"type": "array"}, "('a', \"it's\", '\\xe9', None,)", ["a", "it's", "é", None]),
        ({"type": "object"}, '{"a": 1', '{"a": 1'),
        ({"type": ["string", "null"]}, "None", None),
        ({"type": ["string", "null"]}, "5", "5"),
        ({"$ref": "#/$defs/Count"}, "5", 5),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({}, '{"a": [1]}', {"a": [1]}),
        ({}, "words", "words"),
    ],
)
def test_a_value_takes_its_type_from_the_schema_or_stays_a_string(schema, written, value):
    tool = {"name": "f", "parameters": {"properties": {"x": schema}, "$defs": {"Count": {"type": "integer"}}}}
    output = f"<tool_call>\n<function=f>\n<parameter=x>\n{written}\n</parameter>\n</function>\n</tool_call>"
    assert calls_of(said("qwen3_coder", output, tools=[tool], special=False)) == [("f", {"x": value})]


def test_python_like_values_take_their_types_too():
    types = {"zip": "string", "code": "string", "days": "integer", "size": "integer"}
    tool = {"name": "f", "parameters": {"properties": {key: {"type": each} for key, each in types.items()}}}
    choice = said("olmo3_instruct", '<function_calls>f(zip=01310, code=12, days="3", size="big")', tools=[tool])
    assert calls_of(choice) == [("f", {"zip": "01310", "code": "12", "days": 3, "size": "big"})]


def test_json_arguments_stream_as_written_after_the_name():
    job = make_job(tools=TOOLS, tool_choice="required", forced_tool="weather")
    log, choice = job.run(job.tokenizer.ids('{"name": "wea', 'ther", "arguments": {', '"city" :"O', 'slo"}', "}"))
    assert [delta.model_dump(exclude_none=True) for entry in log for delta in entry.event.tool_calls or ()] == [
        {
            "index": 0,
            "id": choice.tool_calls[0].id,
            "type": "function",
            "function": {"name": "weather", "arguments": "{"},
        },
        {"index": 0, "function": {"arguments": '"city" :"O'}},
        {"index": 0, "function": {"arguments": 'slo"}'}},
    ]


@pytest.mark.parametrize(("name", "call"), [("qwen2_5", f"<tool_call>{CALL}"), ("qwen3_coder", FUNCTION)])
def test_a_call_that_was_cut_off_does_not_look_finished(name, call):
    cut_off = call[: call.index("slo")]
    limited = said(name, cut_off, special=False, sampling={"max_tokens": len(cut_off)})
    assert (limited.finish_reason, limited.tool_calls[0].arguments) == ("length", '{"city": "O')
    assert said(name, cut_off).finish_reason == "stop"


def test_without_parallel_calls_the_answer_ends_with_the_first():
    first = f"<tool_call>{CALL}"
    choice = said("qwen2_5", f"{first}</tool_call><tool_call>{TIME}", special=False, parallel_tool_calls=False)
    assert (calls_of(choice), choice.tokens, choice.finish_reason) == (ONE, len(first), "tool_calls")


def test_none_neither_shows_tools_nor_reads_calls():
    assert "weather" not in job_for("qwen2_5", tool_choice="none").prompt
    assert not said("qwen2_5", f"<tool_call>{CALL}", tool_choice="none").tool_calls


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"tool_choice": "required", "forced_tool": "nope"}, "tool_choice", "'nope'"),
        ({"tool_choice": "required", "tools": []}, "tool_choice", "a tool"),
        ({"tool_choice": "required", "info": {"capabilities": frozenset()}}, "tool_choice", "scripted"),
        ({"tool_choice": "required", "tools": [{"name": "f", "parameters": {"not": {}}}]}, "tools", "not"),
        ({"grammar": {"regex": "a"}}, "tools", "regex"),
        ({"prompts": ["a"]}, "tools", "messages"),
    ],
)
def test_tools_that_cannot_be_served_are_refused_by_name(fields, param, words):
    problem = refusal_of(**{"tools": TOOLS} | fields)
    assert problem.param == param
    assert words in problem.message


@pytest.mark.parametrize(
    ("name", "opening", "repeated", "ending"),
    [
        ("qwen3", "<think>", f"<tool_call>{TIME}</tool_call>\n", "</think>No."),
        ("qwen3", "<think>", '{"arguments": ', ""),
        ("qwen3", "", '{"type": ', ""),
        ("olmo3_instruct", "", "time()\n", "No."),
    ],
)
def test_a_model_that_repeats_itself_is_read_in_linear_time(name, opening, repeated, ending, monkeypatch):
    looks, sees = [], Cursor.sees
    monkeypatch.setattr(Cursor, "sees", lambda *arguments: looks.append(1) or sees(*arguments))

    def work(count):
        job, text = job_for(name, special=False), repeated * count
        looks.clear()
        choice = job.run(job.tokenizer.encode(opening + text + ending))[1]
        assert (text.strip() in (choice.reasoning or choice.text), choice.tool_calls) == (True, [])
        return len(looks)

    assert work(40) < 2.2 * work(20)
