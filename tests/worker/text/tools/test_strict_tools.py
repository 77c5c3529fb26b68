"""Strict tools under `auto`: the model chooses freely whether to call, and a grammar binds each call."""

import json

import pytest
from jsonschema import Draft202012Validator

from tests.support.byte_tokenizer import END_ID
from tests.worker.text.scripts import INFO, PieceTokenizer, assert_stream_is_choice, make_job, refusal_of
from tests.worker.text.tool_templates import TEMPLATES, TOOLS
from tests.worker.text.tools.test_tools import BOTH, CALL, LLAMA_CALL, ONE, OSLO, SPECIAL, TIME, calls_of
from tokenspool_worker.engines.interface import Logprob, Update
from tokenspool_worker.text.plan import can_resume

STRICT = [TOOLS[0] | {"strict": True}, TOOLS[1]]
WRONG = '{"name": "weather", "arguments": {"town": 7}}'
FORGETFUL = {"capabilities": INFO.capabilities - {"resume_grammar"}}


def job_for(tool_format=None, **fields):
    return make_job(PieceTokenizer(SPECIAL, TEMPLATES.get(tool_format)), **{"tools": STRICT} | fields)


class Model:
    """Says the next of `segments` in each sequence, and sees that one under a grammar follows it."""

    def __init__(self, job, segments):
        self.job = job
        self.segments = [job.tokenizer.ids(*segment) for segment in segments]
        # Which segment a sequence is, by where it begins. The first run fills this in.
        self.places = {}
        self.contexts = []

    def run(self, *, step=1, logged=()):
        generation, log = self.job.start(logged), list(logged)
        sequence = next(iter(generation.sequences(1, "")), None)
        while sequence:
            self.contexts.append(self.job.tokenizer.decode(sequence.output_ids))
            segment = self.segments[
                self.places.setdefault((sequence.grammar_from, bool(sequence.grammar)), len(self.places))
            ]
            if sequence.grammar:
                Draft202012Validator(sequence.grammar.json_schema).validate(
                    json.loads(self.job.tokenizer.decode(segment))
                )
            rest = [*segment, END_ID][len(sequence.output_ids) - sequence.grammar_from :]
            for start in range(0, len(rest), step):
                block = rest[start : start + step]
                logprobs = None if sequence.logprobs is None else [Logprob(-1.0)] * len(block)
                update = Update(sequence.id, block, logprobs, finish="stop" if END_ID in block else None)
                log += filter(None, [generation.feed(update)])
            assert generation.is_finished(sequence.id)
            sequence = generation.follow_up(sequence.id)
        return log, generation.output().choices[0]


def settled(job, segments):
    """The choice and what each sequence began with, the same in blocks and after a failover at every event."""
    model = Model(job, segments)
    log, choice = model.run()
    contexts = list(model.contexts)
    assert len(contexts) == len(segments)
    for cut in range(len(log) + 1):
        resumed_log, resumed = model.run(step=1 + cut % 7, logged=log[:cut])
        assert resumed == choice
        assert_stream_is_choice(resumed_log, resumed)
    return choice, contexts


@pytest.mark.parametrize("info", [None, FORGETFUL])
@pytest.mark.parametrize(
    ("tool_format", "segments", "contexts", "text", "calls"),
    [
        ("hermes", [["<tool_call>", "\n", *WRONG], CALL, ["</tool_call>"]], ["<tool_call>\n"], "", ONE),
        (None, [["Wait. <tool", '_call>{"na', "me"], CALL, "Done"], ["Wait. <tool_call>"], "Wait. Done", ONE),
        ("hermes", [["<tool_call>", ' {"', "nonsense"], CALL, ""], ["<tool_call>"], "", ONE),
        ("hermes", [["<tool_call>", b"{\xe6", b"\x97\xa5"], CALL, ""], ["<tool_call>"], "", ONE),
        (
            "hermes",
            ["<tool_call>{", CALL, "</tool_call><tool_call>{", TIME, ""],
            ["<tool_call>", f"<tool_call>{CALL}</tool_call><tool_call>"],
            "",
            BOTH,
        ),
        ("hermes", ["<tool_call>{", TIME, WRONG, CALL, ""], ["<tool_call>", f"<tool_call>{TIME}"], "", BOTH[::-1]),
        ("llama3", [WRONG, LLAMA_CALL, ""], [""], "", ONE),
        ("llama3", ['{"parameters": {"town": 7}, "name": "weather"}', LLAMA_CALL, ""], [""], "", ONE),
        ("llama3", [["<|python_tag|>", *WRONG], LLAMA_CALL, ""], ["<|python_tag|>"], "", ONE),
        ("mistral", [["[TOOL_CALLS]", ' [{"'], CALL, f", {WRONG}", TIME, "]"], None, "", BOTH),
        (
            "mistral",
            [["[TOOL_CALLS]", "weather", "[ARGS]", '{"town'], OSLO, ["[TOOL_CALLS]", "time", "[ARGS]", "{}"]],
            ["[TOOL_CALLS]weather[ARGS]"],
            "",
            BOTH,
        ),
        ("mistral", [["[TOOL_CALLS]", "climate", "[ARGS]", "{}"], CALL, ""], ["[TOOL_CALLS]"], "", ONE),
    ],
)
def test_a_call_is_written_anew_under_its_grammar(tool_format, segments, contexts, text, calls, info):
    choice, seen = settled(job_for(tool_format, info=info), segments)
    assert (choice.text, calls_of(choice), choice.finish_reason) == (text, calls, "tool_calls")
    assert contexts is None or seen[1::2] == contexts


@pytest.mark.parametrize(
    ("tool_format", "text"),
    [("hermes", "A <tool_call> is a tag"), ("hermes", WRONG), ("llama3", '{"name": "Bob", "parameters": {}}')],
)
def test_an_answer_that_is_no_call_is_left_free(tool_format, text):
    choice, _ = settled(job_for(tool_format), [text])
    assert (choice.text, choice.tool_calls, choice.finish_reason) == (text, [], "stop")


@pytest.mark.parametrize("info", [None, FORGETFUL])
@pytest.mark.parametrize(
    "schema",
    [
        {"type": "object"},
        {"properties": {"title": {}}},
        {"type": "object", "properties": {"title": {}}, "additionalProperties": True},
        {"type": "object", "properties": {"name": {}, "arguments": {}}},
        {"anyOf": [{"type": "object"}, {"type": "null"}]},
    ],
)
def test_a_wrong_call_cannot_slip_through_an_open_answer_schema(schema, info):
    job = job_for(tools=TOOLS, grammar={"json_schema": schema}, info=info)
    [sequence] = (generation := job.start()).sequences(1, "")
    generation.feed(Update(sequence.id, job.tokenizer.byte_ids(WRONG)))
    call = generation.follow_up(sequence.id)
    assert (call.output_ids, Draft202012Validator(call.grammar.json_schema).is_valid(json.loads(WRONG))) == ((), False)
    generation.feed(Update(call.id, job.tokenizer.byte_ids(CALL)))
    assert calls_of(generation.output().choices[0]) == ONE

    log, answer = job.run(b'{"title": "Streamed as it comes"}')
    assert (answer.text, len(log) > 20) == ('{"title": "Streamed as it comes"}', True)


def test_the_model_may_think_first_and_a_call_that_it_only_thinks_of_is_none():
    choice, _ = settled(job_for("hermes"), ["<think>So <tool_call>{}?</think><tool_call>{", CALL, ""])
    assert (choice.reasoning, calls_of(choice)) == ("So <tool_call>{}?", ONE)


def test_text_held_for_a_stop_string_is_withdrawn_too():
    choice, contexts = settled(job_for("hermes", stop=['"never']), [["<tool_call>", '{"ne', "t"], CALL, ""])
    assert (choice.text, calls_of(choice), contexts[1]) == ("", ONE, "<tool_call>")


def test_without_parallel_calls_nothing_follows_the_call():
    choice, _ = settled(job_for("hermes", parallel_tool_calls=False), ["<tool_call>{", CALL])
    assert (calls_of(choice), choice.finish_reason) == (ONE, "tool_calls")


@pytest.mark.parametrize("info", [None, FORGETFUL])
def test_withdrawn_tokens_count_towards_max_tokens(info):
    opening = "<tool_call>{"
    job = job_for("hermes", info=info, sampling={"max_tokens": len(opening + CALL) - 4})
    choice, _ = settled(job, [opening, CALL])
    assert (calls_of(choice), choice.finish_reason) == ([("weather", OSLO[:-3])], "length")


@pytest.mark.parametrize(("info", "deltas"), [(None, len(OSLO)), (FORGETFUL, 1)])
def test_a_call_is_streamed_only_where_a_failover_could_continue_it(info, deltas):
    job = job_for("hermes", info=info, logprobs=0)
    log, choice = Model(job, ["<tool_call>{", CALL, ""]).run()
    assert sum(bool(entry.event.tool_calls) for entry in log) == deltas
    assert [each for entry in log for each in entry.event.logprobs] == choice.logprobs
    assert len(choice.logprobs) == choice.tokens
    assert can_resume(job.plan, INFO)
    assert can_resume(job.plan, INFO.model_copy(update=FORGETFUL)) == (deltas == 1)


def test_the_grammar_binds_names_and_the_arguments_of_strict_tools_alone():
    loose = {"name": "loose", "parameters": {"properties": {"tags": {"uniqueItems": True}}}}
    admits = Draft202012Validator(job_for(tools=[*STRICT, loose]).plan.strict_calls.call.json_schema).is_valid
    assert admits(json.loads(CALL))
    assert admits({"name": "loose", "arguments": {"anything": 1}})
    assert not admits(json.loads(WRONG))
    assert not admits({"name": "weather", "arguments": {"city": "Oslo", "more": 1}})
    assert not admits({"name": "climate", "arguments": {}})


def test_what_cannot_be_enforced_is_refused_by_name():
    assert refusal_of(tools=STRICT, info={"capabilities": frozenset()}).param == "strict"
    problem = refusal_of(tools=[{"name": "tag", "strict": True, "parameters": {"not": {}}}])
    assert (problem.param, "`not`" in problem.message) == ("tools", True)
    assert make_job(tools=TOOLS, info={"capabilities": frozenset()}).plan.strict_calls is None
