"""`strict`, `required`, a named tool and a typed answer: what is valid stands, and what is not is written again."""

import json
import random

import pytest
from jsonschema import Draft202012Validator, FormatChecker

from tests.worker.text.scripts import INFO, Model, make_job, refusal_of
from tests.worker.text.templates import FAMILIES, TOOLS, calls_of, job_for, own_turn
from tests.worker.text.test_learning import AWKWARD, NOTE
from tests.worker.text.tools.test_calls import BOTH, CALL, ONE, OSLO, TIME
from tokenspool_worker.engines.interface import Update
from tokenspool_worker.text.plan import can_resume

STRICT = [TOOLS[0] | {"strict": True}, TOOLS[1]]
WRONG = [("weather", {"city": "Rome"})]
LIKE_VLLM = {"capabilities": INFO.capabilities - {"resume_grammar"}}
LIKE_LLAMA_SERVER = {"capabilities": INFO.capabilities - {"resume_grammar", "lark"}}
THINKS = {"template_kwargs": {"enable_thinking": True}}
TYPED = {"grammar": {"json_schema": {"type": "object", "properties": {"sky": {"type": "string"}}}}}
PLACE = {"type": "object", "properties": {"z": {"type": "integer"}, "a": {"$ref": "#/$defs/Place"}}, "required": ["z"]}
RICH = {
    "name": "book",
    "strict": True,
    "parameters": {
        "type": "object",
        "$defs": {"Place": PLACE},
        "properties": {
            "where": {"$ref": "#/$defs/Place"},
            "day": {"type": "string", "format": "date"},
            "code": {"type": "string", "pattern": "^[A-Z]{2}\\d$"},
            "name": {"type": "string", "minLength": 2, "maxLength": 5},
            "side": {"anyOf": [{"enum": ["north", "it's"]}, {"type": "null"}]},
            "nights": {"type": "integer", "minimum": 1, "maximum": 9},
            "tags": {"type": "array", "items": {"type": "string", "maxLength": 3}, "minItems": 1, "maxItems": 2},
            "extras": {"type": "object", "additionalProperties": {"type": "boolean"}},
            "note": {"type": "string"},
        },
        "required": ["where", "day", "code", "name", "side", "nights", "tags", "extras"],
    },
}
BOOKING = {
    "tags": ["a", "b"],
    "side": None,
    "nights": 2,
    "name": "O'Ha",
    "extras": {"bed": True},
    "code": "AB1",
    "day": "2026-12-31",
    "where": {"a": {"z": 2}, "z": 1},
}
MODES = {
    "strict": {},
    "required": {"tool_choice": "required"},
    "named": {"tool_choice": "required", "forced_tool": "weather"},
    "typed": TYPED,
}


@pytest.mark.parametrize("info", [None, LIKE_LLAMA_SERVER], ids=["streamed", "whole"])
@pytest.mark.parametrize("name", FAMILIES)
def test_a_valid_call_is_the_free_call_in_any_key_order_and_needs_no_grammar(name, info):
    for tool, arguments in ((NOTE | {"strict": True}, AWKWARD), (RICH, BOOKING), (TOOLS[1], {})):
        free = job_for(name, tools=[tool | {"strict": False}], **THINKS)
        calls = [(tool["name"], arguments)]
        text = own_turn(name, free, thought="Hm", calls=calls)
        expected = Model(free, text).run()[1]
        assert calls_of(expected) == calls
        for mode in ({}, {"tool_choice": "required"}):
            job = job_for(name, tools=[tool], info=info, **THINKS, **mode)
            model = Model(job, text)
            assert (job.prompt, model.run()[1], model.sequences) == (free.prompt, expected, [("", False)])


@pytest.mark.parametrize("info", [None, LIKE_VLLM], ids=["streamed", "whole"])
@pytest.mark.parametrize("name", FAMILIES)
def test_a_wrong_call_goes_on_in_the_models_own_format_across_a_failover(name, info):
    job = job_for(name, tools=STRICT, info=info, **THINKS)
    wrong, right = (own_turn(name, job, thought="Hm", calls=calls) for calls in (WRONG, ONE))
    model = Model(job, wrong, right)
    choice = model.settled(every=3)
    assert (choice.text, calls_of(choice), choice.finish_reason) == ("", ONE, "tool_calls")
    kept, bound = model.sequences[1]
    assert (bound, "city" in kept) == (True, info is None)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", FAMILIES)
def test_a_call_of_a_tool_that_is_not_on_offer_is_written_again(name, mode):
    job = job_for(name, tools=STRICT, **THINKS, **MODES[mode])
    if name in ("llama3_1", "inkling", "muse_spark") and mode in ("strict", "typed"):
        # These have no markup before the name, which alone makes it a call.
        wrong = own_turn(name, job, calls=[("weather", {})])
    else:
        wrong = own_turn(name, job, calls=[("climate", {"city": "Oslo"})])
    assert calls_of(Model(job, wrong, own_turn(name, job, calls=ONE), chance=random.Random(1)).run()[1])[0][0] in (
        ("weather",) if mode == "named" else ("weather", "time")
    )


@pytest.mark.parametrize("special", [True, False], ids=["tokens", "letters"])
@pytest.mark.parametrize("name", FAMILIES)
def test_whatever_the_grammar_admits_is_read_as_a_valid_call(name, special):
    # Free text that must end by chance needs a closing token.
    parameters = RICH["parameters"] | {"properties": dict(RICH["parameters"]["properties"])}
    if not special or name in ("muse_spark", "deepseekv4_1_flash"):
        parameters["properties"].pop("note")
    job = job_for(name, special, tools=[RICH | {"parameters": parameters}], tool_choice="required", forced_tool="book")
    validator = Draft202012Validator(parameters, format_checker=FormatChecker(["date"]))
    for seed in range(4):
        _, choice = Model(job, "", chance=random.Random(seed)).run()
        [(_, arguments)] = calls_of(choice)
        assert (choice.text, choice.finish_reason) == ("", "tool_calls")
        validator.validate(arguments)


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3_coder", "gemma4", "olmo3_instruct"])
def test_a_schema_that_only_json_can_hold_is_enforced_on_json(name):
    listed = {"x": {"allOf": [{"type": "string"}, {"enum": ["a"]}]}}
    parameters = {"properties": listed, "required": ["x"], "additionalProperties": False, "minProperties": 1}
    job = job_for(name, tools=[{"name": "f", "parameters": parameters}], tool_choice="required", forced_tool="f")
    model = Model(job, own_turn(name, job, calls=[("f", {"x": "b"})]), chance=random.Random(0))
    assert calls_of(model.run()[1]) == [("f", {"x": "a"})]


def test_references_in_parameters_resolve():
    listed = {"count": {"$ref": "urn:shop:f#/$defs/N"}, "next": {"$ref": "#"}, "tag": {"const": {"$ref": "#"}}}
    tool = {"name": "f", "parameters": {"$id": "urn:shop:f", "$defs": {"N": {"type": "integer"}}, "properties": listed}}
    job = job_for("qwen2_5", tools=[tool], tool_choice="required")
    right = [("f", {"next": {"count": 1}, "tag": {"$ref": "#"}})]
    texts = (own_turn("qwen2_5", job, calls=calls) for calls in ([("f", {"next": {"count": "1"}})], right))
    assert calls_of(Model(job, *texts).settled()) == right


@pytest.mark.parametrize(
    ("name", "wrong", "right"),
    [
        ("qwen2_5", '<tool_call>\n{"name": "weather", "arguments": {"town": 7}}', f"<tool_call>\n{CALL}\n</tool_call>"),
        ("qwen3_coder", "<tool_call>\n<function=weather>\n</function>", f"{CALL}\n"),
    ],
)
def test_an_engine_without_lark_writes_a_wrong_call_again_in_json(name, wrong, right):
    job = job_for(name, tools=STRICT, info=LIKE_LLAMA_SERVER)
    assert calls_of(Model(job, wrong, right).settled()) == ONE


@pytest.mark.parametrize(
    "wrong",
    [
        '<tool_call>\n{"name": "weather", "arguments": {"city": "Os',
        '<tool_call>\n{"name": "weather", "arguments": {}}',
        '<tool_call>\n{"arguments": {"city": 7}, "name": "weather"}',
        '<tool_call>\n{"name": "weather"}',
        "<tool_call>\n{not json}",
        '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo", "more": 1}}',
    ],
)
def test_each_kind_of_wrong_call_is_caught_and_the_model_is_then_free_again(wrong):
    right = f"Wait.\n<tool_call>\n{CALL}\n</tool_call>\n<tool_call>\n{TIME}\n</tool_call>\nDone"
    choice = Model(job_for("qwen2_5", tools=STRICT), f"Wait.\n{wrong}", right).settled()
    assert (choice.text, calls_of(choice)) == ("Wait.\nDone", BOTH)


def test_a_wrong_call_in_bare_json_is_corrected_where_it_stands():
    assert calls_of(Model(job_for("glm4moe", tools=STRICT), CALL.replace("Oslo", "Rome"), CALL).settled()) == ONE


def test_a_token_may_span_the_start_of_the_arguments():
    job = job_for("qwen2_5", tools=STRICT)
    [sequence] = (generation := job.start()).sequences(1, "")
    pieces = ["<tool_call>", '{"name": "weather", "arguments', '": {"', 'city": ', '"Ro']
    generation.feed(Update(sequence.id, job.tokenizer.ids(*pieces)))
    bound = generation.follow_up(sequence.id)
    assert job.tokenizer.decode(bound.output_ids[bound.grammar_from :]) == '": {"city": '
    assert "".join(map(chr, Model(job, chance=random.Random(0))._tokens(bound))).strip()[0] == '"'


@pytest.mark.parametrize("name", FAMILIES)
def test_a_model_that_owes_a_call_thinks_first_and_its_prose_is_withdrawn(name):
    job = job_for(name, tool_choice="required", forced_tool="weather", **THINKS)
    prose = own_turn(name, job, thought="Hm", content="No tool needed.")
    choice = Model(job, prose, chance=random.Random(2)).run()[1]
    assert (choice.reasoning, choice.text) == ("Hm" if "Hm" in prose else None, "")
    assert calls_of(choice) in (ONE, [("weather", {"city": "Lima"})])


@pytest.mark.parametrize("mode", ["required", "typed"])
def test_a_few_words_may_lead_to_a_call_and_words_after_it_end_the_turn(mode):
    model = Model(job_for("qwen2_5", **MODES[mode]), f"Let me look.\n<tool_call>\n{CALL}\n</tool_call>\nAnd so on.")
    choice = model.settled()
    assert (choice.text, calls_of(choice), choice.finish_reason, len(model.sequences)) == ("", ONE, "tool_calls", 1)


def test_a_valid_call_may_be_indented():
    text = "<tool_call>\n" + json.dumps({"name": "book", "arguments": BOOKING}, indent=4)
    model = Model(job_for("qwen2_5", tools=[RICH]), text)
    assert (calls_of(model.run()[1]), len(model.sequences)) == ([("book", BOOKING)], 1)


def test_required_calls_end_after_sixteen():
    choice = Model(job_for("qwen2_5", tool_choice="required"), f"<tool_call>{TIME}</tool_call>" * 20).run()[1]
    assert (len(choice.tool_calls), choice.finish_reason) == (16, "tool_calls")


@pytest.mark.parametrize("tools", [TOOLS, []], ids=["tools", "alone"])
@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "gemma4_v5", "gptoss", "mistral_large_4", "muse_spark"])
def test_a_model_thinks_before_a_typed_answer(name, tools):
    job = job_for(name, tools=tools, **TYPED, **THINKS)
    texts = [own_turn(name, job, thought="Hm", content=each) for each in ("Blue, I say. " * 30, '{"sky": "blue"}')]
    choice = Model(job, texts[0], texts[1].partition("}")[0] + "}").settled()
    assert (choice.reasoning, choice.text, choice.finish_reason) == ("Hm", '{"sky": "blue"}', "stop")
    assert ('"sky"' in job.prompt) or not tools


def test_a_thought_that_the_model_never_closes_is_closed_for_it():
    job = job_for("qwen3_5_think", tools=[], grammar={"choice": ["yes"]})
    choice = Model(job, "Hm", "Hm\n</think>\n\nyes").settled()
    assert (choice.reasoning, choice.text) == ("Hm", "yes")


@pytest.mark.parametrize(("name", "ending"), [("qwen2_5", "assistant\n"), ("deepseek_r1_distill", "</think>\n\n")])
def test_without_thinking_a_grammar_binds_from_the_first_token(name, ending):
    job = job_for(name, tools=[], template_kwargs={"enable_thinking": False}, **TYPED)
    model = Model(job, "{}")
    assert (job.prompt.endswith(ending), model.settled().text, model.sequences) == (True, "{}", [("", True)])


def test_withdrawn_tokens_count_towards_max_tokens():
    wrong, right = (f'<tool_call>{{"name": "weather", "arguments": {{"city": "{city}"}}}}' for city in ("R", "Oslo"))
    job = job_for("qwen2_5", special=False, tools=STRICT, sampling={"max_tokens": len(right) - 4})
    choice = Model(job, wrong, right).settled()
    assert (choice.tool_calls[0].arguments, choice.finish_reason) == (OSLO[:-4], "length")


def test_text_held_for_a_stop_string_is_withdrawn_too():
    job = job_for("qwen2_5", tools=STRICT, stop=['"Rox'])
    assert calls_of(Model(job, CALL.replace("Oslo", "Rome"), CALL).settled()) == ONE


@pytest.mark.parametrize(("info", "streamed"), [(None, True), (LIKE_VLLM, False)])
def test_a_call_is_streamed_only_where_a_failover_could_continue_it(info, streamed):
    job = job_for("qwen2_5", tools=STRICT, info=info, logprobs=0)
    log, choice = Model(job, f"<tool_call>{CALL}").run()
    assert (sum(bool(entry.event.tool_calls) for entry in log) > 1) == streamed
    assert [each for entry in log for each in entry.event.logprobs] == choice.logprobs
    assert len(choice.logprobs) == choice.tokens
    other = INFO.model_copy(update={"context": 20_000})
    assert can_resume(job.plan, other)
    assert can_resume(job.plan, other.model_copy(update=LIKE_VLLM)) != streamed


def test_beside_a_strict_tool_another_takes_any_arguments():
    loose = {"name": "loose", "parameters": {"properties": {"tags": {"uniqueItems": True}}}}
    call = json.dumps({"name": "loose", "arguments": {"anything": 1}})
    assert calls_of(Model(make_job(tools=[*STRICT, loose]), call).settled()) == [("loose", {"anything": 1})]


def test_what_cannot_be_enforced_is_refused_by_name():
    assert refusal_of(tools=STRICT, info={"capabilities": frozenset()}).param == "strict"
    problem = refusal_of(tools=[{"name": "tag", "strict": True, "parameters": {"not": {}}}])
    assert (problem.param, "`not`" in problem.message) == ("tools", True)
    assert not make_job(tools=TOOLS, info={"capabilities": frozenset()}).plan.calls.enforces
