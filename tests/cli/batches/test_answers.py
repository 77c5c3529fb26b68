import csv
import json
from pathlib import Path

import pytest

from tokenspool.batches.answers import Answer, read_answer, write_answers
from tokenspool.batches.items import Item
from tokenspool.batches.progress import RateEstimate
from tokenspool.batches.run import Counts


def item(**columns):
    return Item(1, "1", "/v1/chat/completions", {"prompt": "p"}, columns)


def table(*answers, fields=()):
    write_answers(Path("out.csv"), answers, fields, bom=False)
    with Path("out.csv").open(newline="", encoding="utf-8") as file:
        return list(csv.reader(file))


@pytest.mark.parametrize("text", ["=1+1", "+A1", "-2+3", "@SUM(A1)", "\t=1", "\r=1", " \n=1", "- a list", "＝1"])
def test_no_heading_cell_or_answer_becomes_a_formula(text):
    assert table(Answer(item(**{text: text}), "ok", text)) == [
        [f"'{text}", "answer", "status", "error"],
        [f"'{text}", f"'{text}", "ok", ""],
    ]


@pytest.mark.parametrize("text", ["-5", "+1.5e3", "-3,5", "-20%", 'a=b,"c"\nd'])
def test_numbers_and_plain_text_stay_as_they_are(text):
    assert table(Answer(item(x=text), "ok", text))[1][:2] == [text, text]


def test_the_inputs_columns_keep_their_names_and_a_schemas_fields_get_columns():
    assert table(Answer(item(Status="open", answer="old"), "ok", {"mood": "glad"}), fields=["mood"]) == [
        ["Status", "answer", "answer_2", "answer.mood", "status_2", "error"],
        ["open", "old", '{"mood": "glad"}', "glad", "ok", ""],
    ]


def test_json_lines_keep_exact_text_on_one_line_each():
    text = "=é\u2028\n\ud800"
    write_answers(Path("out.jsonl"), [Answer(item(n=1), "ok", text)], (), bom=False)
    [line] = Path("out.jsonl").read_text("utf-8").splitlines()
    assert json.loads(line) == {"n": 1, "answer": text, "status": "ok", "error": None}


def answered(body):
    return {"response": {"status_code": 200, "body": body}, "error": None}


@pytest.mark.parametrize(
    ("result", "status", "value"),
    [
        (answered({"choices": [{"message": {"content": '{"a": 1}'}, "finish_reason": "stop"}]}), "ok", {"a": 1}),
        (answered({"choices": [{"text": '{"a"', "finish_reason": "length"}]}), "cut_off", '{"a"'),
        (
            answered({"status": "incomplete", "output": [{"type": "message", "content": [{"text": "a"}]}]}),
            "cut_off",
            "a",
        ),
        (answered({"data": [{"embedding": [0.5, 1]}]}), "ok", [0.5, 1]),
        (answered({"error": {"message": "Too long."}}), "failed", None),
        ({"response": None, "error": {"message": "Expired."}}, "failed", None),
        (None, "failed", None),
    ],
)
def test_each_routes_result_is_read_and_flagged(result, status, value):
    answer = read_answer(item(), result, finished=True, is_json=True)
    assert (answer.status, answer.value) == (status, value)
    assert bool(answer.error) == (status != "ok")


def test_the_rate_leaves_out_earlier_runs_and_the_wait_for_a_worker():
    pace = RateEstimate()
    assert pace.describe(Counts(5000, 1000, 0, False), now=0) == "1,000 of 5,000 lines"
    pace.describe(Counts(5000, 1000, 0, False), now=60)
    described = pace.describe(Counts(5000, 1400, 2, False), now=70)
    assert described == "1,400 of 5,000 lines, 2 failed, 40.0 a second, about 0:01:30 left"
