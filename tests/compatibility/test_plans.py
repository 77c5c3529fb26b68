"""A job that a release left in the middle of a tool call goes on exactly, from whichever event was its last."""

import json
from pathlib import Path

import pytest

from tests.worker.text.scripts import INFO, Job, PieceTokenizer, assert_stream_is_choice
from tests.worker.text.templates import TOOLS, job_for
from tokenspool_shared.events import LoggedTokens, TokenEvent
from tokenspool_shared.outputs import Choice
from tokenspool_shared.requests import GenerateRequest
from tokenspool_worker.engines.interface import Update
from tokenspool_worker.text.plan import Plan, can_resume

RECORDS = [
    each for path in Path(__file__).parent.glob("releases/*/plans.json") for each in json.loads(path.read_text())
]


@pytest.mark.parametrize("record", RECORDS, ids=range(len(RECORDS)))
def test_a_release_s_plan_goes_on_from_every_event(record):
    tokenizer = PieceTokenizer(record["special"])
    tokenizer._pieces = [piece.encode() for piece in record["pieces"]]
    job = Job(GenerateRequest(**record["request"]), Plan(**record["plan"]), tokenizer)
    logged = [LoggedTokens(TokenEvent(**event), tuple(token_ids)) for token_ids, event in record["log"]]
    assert can_resume(job.plan, INFO)
    for cut, resumed in enumerate(record["resumed"]):
        generation, log = job.start(logged[:cut]), logged[:cut]
        [sequence] = generation.sequences(1, "")
        assert [tokenizer.decode(sequence.output_ids), sequence.grammar and sequence.grammar_from] == resumed
        for token_id in (token_id for entry in logged[cut:] for token_id in entry.token_ids):
            log += filter(None, [generation.feed(Update(sequence.id, [token_id]))])
            if generation.is_finished(sequence.id):
                sequence = generation.follow_up(sequence.id)
        assert generation.output().choices == [Choice(**record["choice"])]
        assert_stream_is_choice(log, generation.output().choices[0])


@pytest.mark.parametrize(
    ("name", "fields", "known_as"),
    [
        ("qwen3", {}, "hermes"),
        ("smollm2", {}, "hermes"),
        ("llama3_1", {}, "llama3"),
        ("qwen3", {"tools": []}, None),
        ("qwen3", {"tools": [TOOLS[0] | {"strict": True}]}, "another model"),
        ("qwen3", {"tools": [], "grammar": {"regex": "a"}}, "another model"),
        ("qwen3_coder", {}, "another model"),
        ("gptoss", {"tools": []}, "another model"),
    ],
)
def test_a_worker_of_format_1_is_told_how_to_read_a_new_plan_or_is_kept_from_it(name, fields, known_as):
    stored = json.loads(job_for(name, **fields).plan.to_json())
    known = stored.get("tools", {}).get("format") if stored["fingerprint"] == INFO.fingerprint else "another model"
    assert known == known_as


def test_an_event_waits_while_text_is_held_that_a_worker_of_format_1_would_take_as_sent():
    job = job_for("qwen2_5")
    log, _ = job.run(job.tokenizer.ids("One.\n", "Two", "<tool_call>", '{"name": "time", "arguments": {"a": 1', "0}}"))
    deltas = [[delta.function.arguments for delta in entry.event.tool_calls or ()] for entry in log]
    assert ([entry.event.text for entry in log], deltas) == (["One.\nTwo", "", ""], [[], ['{"a": 10}'], []])
