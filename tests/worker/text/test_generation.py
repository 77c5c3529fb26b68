import math
import subprocess
import sys

import pytest

from tests.support.byte_tokenizer import END_ID
from tests.worker.text.scripts import PieceTokenizer, make_job, settled
from tokenspool_shared.events import TokenEvent
from tokenspool_worker.engines.interface import Logprob, Update


def texts(log):
    return [entry.event.text for entry in log]


def test_a_stop_string_across_tokens_sends_only_what_precedes_it():
    job = make_job(stop=["QRS"])
    log, choice = job.run(job.tokenizer.ids("PQ", "R", "ST", "U"))
    assert texts(log) == ["P", ""]
    assert (choice.text, choice.finish_reason, choice.tokens) == ("P", "stop_string", 3)


def test_held_text_is_sent_when_the_match_breaks_off():
    job = make_job(stop=["QRS"])
    log, _ = job.run(job.tokenizer.ids("PQ", "R", "X", "Q"))
    assert texts(log) == ["P", "QRX", "Q"]
    assert [len(entry.token_ids) for entry in log] == [1, 2, 2]


def test_a_stop_string_may_spell_a_special_token():
    job = make_job(PieceTokenizer(["<|user|>", "<|pad|>"]), stop=["<|user|>"])
    choice = settled(job, job.tokenizer.byte_ids("a", "<|pad|>", "b", "<|user|>", "c"))
    assert (choice.text, choice.finish_reason) == ("ab", "stop_string")


@pytest.mark.parametrize(
    ("fields", "text", "reason", "tokens"),
    [
        ({"stop": ["c"]}, "ab", "stop_string", 3),
        ({"sampling": {"max_tokens": 2}}, "ab", "length", 2),
        ({"sampling": {"max_tokens": 5}}, "abcd", "stop", 5),
        ({}, "abcd", "stop", 5),
        ({"sampling": {"max_tokens": 6, "ignore_eos": True}}, "abcde", "length", 6),
    ],
)
def test_output_and_usage_end_inside_a_draft_block(fields, text, reason, tokens):
    block = [*b"abcd", END_ID, *b"efg"]
    (entry,), choice = make_job(logprobs=0, **fields).run(block, step=100)
    assert (choice.text, choice.finish_reason, choice.tokens) == (text, reason, tokens)
    assert list(entry.token_ids) == [token.id for token in choice.logprobs] == block[:tokens]


def test_a_character_that_spans_tokens_is_sent_whole():
    log, _ = make_job().run("😀日".encode())
    assert texts(log) == ["😀", "日", ""]


def test_a_character_cut_off_by_the_limit_is_dropped():
    choice = settled(make_job(sampling={"max_tokens": 3}), "a😀".encode())
    assert (choice.text, choice.tokens) == ("a", 3)


def test_line_breaks_and_outer_spaces_are_kept():
    text = " \n a\r\nb\rc\u2028d\u2029\x85\x00 \n"
    assert settled(make_job(), text.encode()).text == text


def test_silent_tokens_are_logged_sixteen_at_a_time():
    job = make_job(PieceTokenizer(["<pad>"]))
    log, _ = job.run(job.tokenizer.ids("<pad>") * 40)
    assert [len(entry.token_ids) for entry in log] == [16, 16, 9]


def test_the_engines_own_ending_releases_held_text_and_survives_replay():
    job = make_job(stop=["abc"])
    generation = job.start()
    (sequence,) = generation.sequences(1, "")
    assert generation.feed(Update(sequence.id, b"ab")) is None
    assert generation.feed(Update(sequence.id, cached_tokens=3)) is None
    last = generation.feed(Update(sequence.id, finish="length"))
    assert (last.event.text, last.token_ids) == ("ab", tuple(b"ab"))
    assert generation.feed(Update(sequence.id, b"late")) is None
    assert job.start([last]).output() == generation.output()


def test_a_new_attempt_runs_only_unfinished_choices_under_new_ids():
    job = make_job(prompts=["a", [98, 99]], n=2, sampling={"temperature": 0, "top_k": -1})
    first = job.start()
    before = first.sequences(2, "owner")
    assert [(list(each.prompt_ids), each.choice) for each in before] == [
        ([97], 0),
        ([97], 1),
        ([98, 99], 0),
        ([98, 99], 1),
    ]
    assert {(each.priority, each.cache_salt, each.sampling.seed, each.sampling.top_k) for each in before} == {
        (2, "owner", 7, 0)
    }
    log = [first.feed(Update(before[1].id, [120, END_ID])), first.feed(Update(before[2].id, b"yz"))]
    assert [first.is_finished(each.id) for each in before] == [False, True, False, False]

    second = job.start(log)
    after = second.sequences(2, "owner")
    assert [bytes(each.output_ids) for each in after] == [b"", b"yz", b""]
    assert not {each.id for each in before} & {each.id for each in after}
    for each in after:
        assert not second.done
        second.feed(Update(each.id, [33, END_ID]))
    assert [(choice.index, choice.text) for choice in second.output().choices] == list(
        enumerate(["!", "x", "yz!", "!"])
    )


def test_best_of_keeps_the_highest_mean_log_probability_also_after_a_failover():
    job = make_job(prompts=["a"], n=2, best_of=3)
    generation = job.start()
    scripts = [(b"x", -3.0), (b"yyyyyy", -1.0), (b"z", -2.0)]
    log = [
        generation.feed(Update(sequence.id, ids, [Logprob(value)] * len(ids), finish="length"))
        for sequence, (ids, value) in zip(generation.sequences(1, ""), scripts, strict=True)
    ]
    choices = generation.output().choices
    assert [(each.index, each.text, each.logprobs) for each in choices] == [(0, "yyyyyy", None), (1, "z", None)]
    assert job.start(log).output() == generation.output()


def test_logprobs_spell_partial_characters_and_stay_valid_json():
    generation = make_job(logprobs=1).start()
    (sequence,) = generation.sequences(1, "")
    entry = generation.feed(Update(sequence.id, [0xF0], [Logprob(-math.inf, [(97, -0.5), (98, -0.7)])]))
    (token,) = TokenEvent.model_validate_json(entry.event.to_json()).logprobs
    assert (token.token, token.bytes, token.logprob) == ("\\xf0", [0xF0], -9999)
    assert [(other.token, other.logprob) for other in token.top_logprobs] == [("a", -0.5)]


def test_echo_opens_the_first_event_and_is_not_repeated():
    job = make_job(prompts=["hi"], echo=True, logprobs=0, stop=["h"])
    first = job.start()
    (sequence,) = first.sequences(1, "")
    assert sequence.prompt_logprobs
    entry = first.feed(Update(sequence.id, b"!", [Logprob(-1.0)], prompt_logprobs=[Logprob(-2.0)]))
    assert (entry.event.text, entry.token_ids) == ("hi!", (33,))
    assert not job.start([entry]).sequences(1, "")[0].prompt_logprobs
    log, choice = job.run(b"!?", logged=[entry])
    assert "".join(texts(log)) == choice.text == "hi!?"
    assert [token.logprob for token in choice.logprobs] == [None, -2, -1, -1, -1]
    assert choice.tokens == 3


def test_a_prompt_can_be_scored_without_generating():
    generation = make_job(prompts=[[104, 105]], echo=True, logprobs=0, sampling={"max_tokens": 0}).start()
    (sequence,) = generation.sequences(1, "")
    assert sequence.max_tokens == 0
    generation.feed(Update(sequence.id, prompt_logprobs=[Logprob(-2.0)], finish="length"))
    (choice,) = generation.output().choices
    assert (choice.text, choice.tokens, [token.token for token in choice.logprobs]) == ("hi", 0, ["h", "i"])


def test_a_limit_of_zero_counts_no_token():
    job = make_job(prompts=["hi"], sampling={"max_tokens": 0})
    assert job.start().sequences(1, "")[0].max_tokens == 1
    choice = settled(job, b"x")
    assert (choice.text, choice.tokens, choice.finish_reason) == ("", 0, "length")


def test_the_text_layer_starts_without_transformers_or_torch():
    code = "import sys, tokenspool_worker.text.generation; print({'torch', 'transformers'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
