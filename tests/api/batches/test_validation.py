import gzip
import json

import pytest

from tests.api.batches.batching import jsonl, line, seeded, texts

WORDS = {"a": "naïve", "b é": "日本語 😀", "c": "one\u2028line"}
CLEAN = jsonl(line(name, f"[say:{word}]", max_tokens=50) for name, word in WORDS.items()).decode()
GOOD = jsonl([line("good")])
SAVED_AS = {
    "clean": CLEAN.encode(),
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "crlf": CLEAN.replace("\n", "\r\n").encode(),
    "cr": CLEAN.replace("\n", "\r").encode(),
    "blank lines": ("\n" + CLEAN.replace("\n", "\n \t\n\n")).encode(),
    "no last newline": CLEAN.rstrip("\n").encode(),
    "powershell": CLEAN.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 with no mark": CLEAN.encode("utf-16-le"),
    "joined files": CLEAN.replace("\n", "\n\ufeff").encode("utf-8-sig") + b"\x1a",
    "no method or url": CLEAN.replace('"method": "POST", "url": "/v1/completions", ', "").encode(),
    "azure's url": CLEAN.replace("/v1/completions", "/completions").replace("POST", "post").encode(),
}


def errors_of(batch):
    assert (batch["status"], batch["request_counts"]["total"], batch["output_file_id"]) == ("failed", 0, None)
    return batch["errors"]["data"]


@pytest.mark.parametrize("form", SAVED_AS)
def test_a_file_as_people_save_it_gives_the_same_answers(batches, form):
    assert texts(batches.results(batches.run(SAVED_AS[form]))) == WORDS


@pytest.mark.parametrize(
    ("bad", "code", "param", "words"),
    [
        (line("good"), "duplicate_custom_id", "custom_id", "'good' is also on line 1"),
        ({"body": {}}, "missing_parameter", "custom_id", "custom_id"),
        (line(7), "invalid_value", "custom_id", "custom_id"),
        ({"custom_id": "x"}, "missing_parameter", "body", "body"),
        (line("x") | {"method": "GET"}, "invalid_method", "method", "'GET'"),
        (line("x") | {"url": "/v1/embeddings"}, "mismatched_endpoint", "url", "'/v1/embeddings'"),
        (line("x", temperature="hot"), "invalid_value", "body.temperature", "temperature"),
        (line("x", n=99), "limit_exceeded", "body.n", "16"),
        (line("x", model="other"), "model_not_found", "body.model", "'other' is unknown"),
        (line("x", webhook="any"), "invalid_value", "body.webhook", "belongs on the batch"),
        (b'{"custom_id": "x",', "invalid_json_line", None, "at column"),
        (b"[1]", "invalid_json_line", None, "no array"),
        ('{"custom_id": "é"}'.encode("cp1252"), "invalid_encoding", None, "Save the file as UTF-8"),
        (b'{"body": ' + b"[" * 70 + b"]" * 70 + b"}", "json_too_deep", None, "nested"),
    ],
)
def test_a_bad_line_is_named_with_its_field(batches, bad, code, param, words):
    content = GOOD + b"\r\n" + (bad if isinstance(bad, bytes) else json.dumps(bad).encode())
    (error,) = errors_of(batches.run(content))
    assert (error["line"], error["code"], error["param"]) == (3, code, param)
    assert error["message"].startswith("Line 3: ")
    assert words in error["message"]


def test_a_bad_default_is_named_as_one(batches):
    (error,) = errors_of(batches.run(GOOD, defaults={"top_p": 7}))
    assert error["param"] == "defaults.top_p"


def test_the_first_hundred_errors_are_all_reported(batches):
    assert [error["line"] for error in errors_of(batches.run(seeded(150, top_p=7)))] == list(range(1, 101))


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"\n \r\n", "only blank lines"),
        (gzip.compress(GOOD, mtime=0), "gzip"),
        (CLEAN.encode("utf-16") + b"x", "UTF-16"),
    ],
    ids=["blank", "gzip", "cut utf-16"],
)
def test_a_file_with_no_lines_to_read_names_the_cause(batches, content, words):
    (error,) = errors_of(batches.run(content))
    assert words in error["message"]
