import json

import pytest
from jsonschema import Draft202012Validator

from tests.worker.text.scripts import HELLO, PieceTokenizer, make_job, refusal_of, settled
from tests.worker.text.tool_templates import TEMPLATES, TOOLS

OSLO = '{"city": "Oslo"}'
CALL = f'{{"name": "weather", "arguments": {OSLO}}}'
LLAMA_CALL = CALL.replace("arguments", "parameters")
TIME = '{"name": "time", "arguments": {}}'
ONE, BOTH = [("weather", OSLO)], [("weather", OSLO), ("time", "{}")]
SPECIAL = ["<tool_call>", "</tool_call>", "[TOOL_CALLS]", "[ARGS]", "[CALL_ID]", "<|python_tag|>"]
HISTORY = [
    *HELLO,
    {
        "role": "assistant",
        "tool_calls": [
            {"id": "call_a", "name": "weather", "arguments": OSLO},
            {"id": "call_b", "name": "time", "arguments": ""},
        ],
    },
    {"role": "tool", "tool_call_id": "call_a", "content": "rain"},
    {"role": "tool", "tool_call_id": "call_b", "content": "noon"},
]


def job_for(tool_format=None, **fields):
    return make_job(PieceTokenizer(SPECIAL, TEMPLATES.get(tool_format)), **{"tools": TOOLS} | fields)


def calls_of(choice):
    return [(call.name, call.arguments) for call in choice.tool_calls]


@pytest.mark.parametrize(
    ("tool_format", "pieces", "text", "calls"),
    [
        ("hermes", ["<tool_call>", f"\n{CALL}\n", "</tool_call>"], "", ONE),
        ("hermes", [f"\n<tool_call>{CALL}</tool_call>\n<tool_call>{TIME}</tool_call>\n"], "", BOTH),
        ("hermes", [f"Wait. <tool_call>{CALL}</tool_call>\nDone <b>"], "Wait. Done <b>", ONE),
        ("hermes", [f'<tool_call>{{"arguments": {OSLO}, "name": "weather"}}'], "", ONE),
        ("hermes", [f'<tool_call>{{"name": "weather", "arguments": {json.dumps(OSLO)}}}'], "", ONE),
        ("hermes", [f"<tool_call>{CALL[:-1]}\n</tool_call>"], "", ONE),
        ("hermes", ['<tool_call>{"name": "time"}</tool_call>'], "", [("time", "{}")]),
        ("hermes", ['<tool_call>{"name": "time", "arguments": null}</tool_call>'], "", [("time", "{}")]),
        ("llama3", [LLAMA_CALL], "", ONE),
        ("llama3", ["<|python_tag|>", f'{{"type": "function", {LLAMA_CALL[1:]}; {TIME}'], "", BOTH),
        ("mistral", ["[TOOL_CALLS]", f' [{CALL[:-1]}, "id": "a1b2c3d4e"}}, {TIME}]'], "", BOTH),
        ("mistral", ["Sure.", "[TOOL_CALLS]", "weather", "[ARGS]", OSLO, "[TOOL_CALLS]", "time{}"], "Sure.", BOTH),
        ("mistral", ["[TOOL_CALLS]", "weather", "[CALL_ID]", "a1b2c3d4e", "[ARGS]", OSLO], "", ONE),
        (None, [f"<tool_call>\n{CALL}\n</tool_call>"], "", ONE),
    ],
)
def test_each_format_is_parsed_with_the_same_ids_after_any_failover(tool_format, pieces, text, calls):
    job = job_for(tool_format)
    choice = settled(job, job.tokenizer.byte_ids(*pieces))
    assert (choice.text, calls_of(choice), choice.finish_reason) == (text, calls, "tool_calls")
    assert len({call.id for call in choice.tool_calls}) == len(calls)


@pytest.mark.parametrize(
    ("tool_format", "text"),
    [
        ("hermes", "a <tool_call> is a tag, and so is <tool"),
        ("hermes", "<tool_call>{not json}</tool_call>"),
        ("hermes", CALL),
        ("llama3", '{"name": "Bob", "parameters": {}}'),
        ("llama3", '{"name": "weather"}'),
        ("llama3", ' [{"city": 1}]'),
        ("mistral", "[1] [TOOL] [2]"),
    ],
)
def test_what_is_no_call_stays_text(tool_format, text):
    choice = settled(job_for(tool_format), text.encode())
    assert (choice.text, choice.tool_calls, choice.finish_reason) == (text, [], "stop")


def test_a_named_call_streams_its_name_first_and_then_only_arguments():
    job = job_for(tool_choice="required", forced_tool="weather")
    log, choice = job.run(job.tokenizer.ids('{"name": "wea', 'ther", "arguments": {', '"city": ', '"Oslo"}', "}"))
    assert [delta.model_dump(exclude_none=True) for entry in log for delta in entry.event.tool_calls or ()] == [
        {
            "index": 0,
            "id": choice.tool_calls[0].id,
            "type": "function",
            "function": {"name": "weather", "arguments": "{"},
        },
        {"index": 0, "function": {"arguments": '"city": '}},
        {"index": 0, "function": {"arguments": '"Oslo"}'}},
    ]


def test_a_call_that_was_cut_off_does_not_look_finished():
    cut_off = f"<tool_call>{CALL}"[:-5].encode()
    assert settled(job_for(sampling={"max_tokens": len(cut_off)}), cut_off).finish_reason == "length"
    assert settled(job_for(), cut_off).finish_reason == "stop"


def test_without_parallel_calls_the_answer_ends_with_the_first():
    first = f"<tool_call>{CALL}"
    choice = settled(job_for(parallel_tool_calls=False), f"{first}</tool_call><tool_call>{TIME}".encode())
    assert (calls_of(choice), choice.tokens, choice.finish_reason) == (ONE, len(first), "tool_calls")


def test_none_neither_shows_tools_nor_reads_calls():
    job = job_for("hermes", tool_choice="none")
    assert "weather" not in job.prompt
    assert not settled(job, f"<tool_call>{CALL}".encode()).tool_calls


def test_a_call_inside_reasoning_is_no_call():
    choice = settled(job_for(), f"<think><tool_call>{TIME}</think>\n<tool_call>{CALL}".encode())
    assert (choice.reasoning, calls_of(choice)) == (f"<tool_call>{TIME}", ONE)


@pytest.mark.parametrize(
    ("fields", "allowed", "barred"),
    [
        ({"forced_tool": "weather"}, CALL, [TIME, CALL.replace("Oslo", "Rome"), CALL.replace('o"', 'o", "x": 1')]),
        ({"parallel_tool_calls": False}, TIME, [f"[{TIME}]", '{"name": "time", "arguments": {"x": 1}}']),
        ({}, f"[{CALL}, {TIME}]", ["[]", '"text"']),
    ],
)
def test_forced_calls_have_a_grammar_whose_output_is_parsed(fields, allowed, barred):
    job = job_for(tool_choice="required", **fields)
    validator = Draft202012Validator(job.start().sequences(1, "")[0].grammar.json_schema)
    assert validator.is_valid(json.loads(allowed))
    assert not any(validator.is_valid(json.loads(text)) for text in barred)
    choice = settled(job, allowed.encode())
    assert (choice.text, len(choice.tool_calls), choice.finish_reason) == ("", allowed.count("name"), "tool_calls")


@pytest.mark.parametrize("root", ["", "urn:shop:f"])
def test_references_in_parameters_still_resolve_in_the_grammar(root):
    references = {"default": {"$ref": f"{root}#/$defs/N"}, "next": {"$ref": root or "#"}}
    parameters = {
        "$id": "urn:shop:f",
        "$defs": {"N": {"type": "integer"}},
        "properties": references | {"tag": {"const": {"$ref": "#"}}},
    }
    job = job_for(tools=[{"name": "f", "parameters": parameters}], tool_choice="required", forced_tool="f")
    validator = Draft202012Validator(job.plan.grammar.json_schema)
    assert validator.is_valid({"name": "f", "arguments": {"next": {"default": 1}, "tag": {"$ref": "#"}}})
    assert not validator.is_valid({"name": "f", "arguments": {"next": {"default": "1"}}})


def test_with_a_response_schema_the_model_may_call_or_answer():
    job = job_for(grammar={"json_schema": {"type": "object", "properties": {"name": {"const": "Bob"}}}})
    assert Draft202012Validator(job.plan.grammar.json_schema).is_valid(json.loads(CALL))
    assert calls_of(settled(job, CALL.encode())) == ONE
    assert settled(job, b'{"name": "Bob"}').text == '{"name": "Bob"}'


@pytest.mark.parametrize("tool_format", sorted(TEMPLATES))
def test_a_tool_aware_template_gets_tools_calls_and_results_in_its_own_shapes(tool_format):
    job = job_for(tool_format, messages=HISTORY)
    assert job.plan.tools.format == tool_format
    assert job.prompt.startswith("tools=weather,time;user:Hello;assistant:")
    assert CALL in job.prompt
    assert job.prompt.endswith(f"{TIME};tool:rain;tool:noon;")


def test_a_template_that_knows_no_tools_gets_them_as_text():
    prompt = job_for(messages=[{"role": "system", "content": "Be brief."}, *HISTORY]).prompt
    assert prompt.startswith('<system>Be brief.\n\nYou have these tools:\n<tools>\n{"name": "weather", "description"')
    assert prompt.endswith(
        f"<user>Hello\n<assistant><tool_call>\n{CALL}\n</tool_call>\n<tool_call>\n{TIME}\n</tool_call>\n"
        "<user><tool_response>\nrain\n</tool_response>\n<tool_response>\nnoon\n</tool_response>\n<assistant>"
    )


def test_a_template_with_no_system_role_gets_the_tools_in_the_first_turn():
    template = "{% for m in messages %}{{ raise_exception('No') if m.role == 'system' else m.content }}{% endfor %}"
    prompt = make_job(PieceTokenizer(template=template), tools=TOOLS).prompt
    assert prompt.startswith("You have these tools")
    assert prompt.endswith("\n\nHello")


@pytest.mark.parametrize("arguments", ["{broken", '"\\ud800"', "[" * 1000 + "]" * 1000], ids=["cut", "lone", "deep"])
def test_earlier_arguments_that_cannot_be_read_stay_text(arguments):
    reply = {"role": "assistant", "tool_calls": [{"id": "a", "name": "time", "arguments": arguments}]}
    assert json.dumps(arguments) in job_for(messages=[*HELLO, reply]).prompt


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
