"""Seeded property tests: the output depends on the text alone, however it is cut and wherever a worker dies."""

import json
from functools import cache
from itertools import pairwise

from hypothesis import given, settings
from hypothesis import strategies as st

from tests.worker.text.scripts import assert_stream_is_choice, make_job, settled
from tests.worker.text.templates import FAMILIES, TOOLS, job_for
from tokenspool_worker.text.output.format import pieces

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=150)
CROWDED = "ab é😀\n"
COUNTS = {"tokens", "reasoning_tokens"}
FRAGMENTS = [
    *("<tool_call>", "</tool_call>", "[TOOL_CALLS]", "[ARGS]", "<|python_tag|>", "<think>", "</think>", "<", "weather"),
    *('{"name": "weather", "arguments": {"city": "x"}}', '{"name": "weather", ', '"arguments": ', '"name"', "{}"),
    *'{}[]",:;\\ \n1é',
]
JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-9, 99) | st.sampled_from([*FRAGMENTS, "\\\\", '\\"']),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(FRAGMENTS), inner, max_size=3),
    max_leaves=5,
)


@cache
def jobs(name):
    return job_for(name, special=False)


def cut(data, whole):
    places = data.draw(st.sets(st.integers(0, len(whole)), max_size=12))
    return [whole[start:end] for start, end in pairwise(sorted({0, len(whole), *places}))]


def before_first_stop(text, stops):
    for end in range(len(text) + 1):
        if lengths := [len(stop) for stop in stops if text[:end].endswith(stop)]:
            return text[: end - max(lengths)], len(text[:end].encode())
    return text, None


@seeded
@given(st.text(max_size=30), st.data())
def test_any_text_is_rebuilt_from_any_split_of_its_bytes(text, data):
    job = make_job(prompts=["x"])
    assert settled(job, job.tokenizer.ids(*cut(data, text.encode()))).text == text


@seeded
@given(st.binary(max_size=30), st.data())
def test_invalid_bytes_read_as_in_a_whole_decoding(raw, data):
    job = make_job(prompts=["x"])
    assert settled(job, job.tokenizer.ids(*cut(data, raw), ".")).text == (raw + b".").decode(errors="replace")


@seeded
@given(st.text(CROWDED, max_size=30), st.lists(st.text(CROWDED, min_size=1, max_size=4), max_size=4), st.data())
def test_output_ends_at_the_first_stop_string_and_usage_at_its_token(text, stops, data):
    job = make_job(stop=stops)
    parts = cut(data, text.encode())
    choice = settled(job, job.tokenizer.ids(*parts))
    expected, stop_end = before_first_stop(text, stops)
    assert choice.text == expected
    if stop_end is None:
        assert (choice.finish_reason, choice.tokens) == ("stop", len(parts) + 1)
    else:
        assert choice.finish_reason == "stop_string"
        assert len(b"".join(parts[: choice.tokens - 1])) < stop_end <= len(b"".join(parts[: choice.tokens]))


@seeded
@given(st.text(CROWDED, max_size=20), st.text(CROWDED, min_size=2, max_size=5))
def test_only_what_could_begin_a_stop_string_is_held_back(text, stop):
    job = make_job(prompts=["x"], stop=[stop + "!"])
    log, _ = job.run(job.tokenizer.ids(text))
    assert stop.startswith(log[-1].event.text)


@settings(seeded, max_examples=1500)
@given(st.sampled_from(FAMILIES), st.data())
def test_malformed_calls_and_thoughts_read_alike_however_they_are_cut(name, data):
    job = jobs(name)
    markup = [piece for each in job.plan.format.markup for piece in (each, *pieces(each)) if piece]
    text = "".join(data.draw(st.lists(st.sampled_from(FRAGMENTS + markup + ["city"]), max_size=14)))
    log, choice = job.run(job.tokenizer.ids(*cut(data, text.encode())))
    assert_stream_is_choice(log, choice)
    assert choice.model_dump(exclude=COUNTS) == job.run(text.encode())[1].model_dump(exclude=COUNTS)
    if name == "qwen2_5" and not choice.tool_calls and "<think>" not in text:
        assert choice.text == text


@settings(seeded, max_examples=60)
@given(
    st.lists(st.dictionaries(st.sampled_from(FRAGMENTS), JSON_VALUES, max_size=2), min_size=1, max_size=2), st.data()
)
def test_any_arguments_come_out_as_they_went_in(calls, data):
    job = make_job(tools=TOOLS)
    text = "".join(f"<tool_call>{json.dumps({'name': 'weather', 'arguments': each})}</tool_call>" for each in calls)
    choice = settled(job, job.tokenizer.ids(*cut(data, text)))
    assert [json.loads(call.arguments) for call in choice.tool_calls] == calls
    assert (choice.text, choice.finish_reason) == ("", "tool_calls")
