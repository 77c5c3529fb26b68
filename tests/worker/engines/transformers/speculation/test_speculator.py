from dataclasses import replace

import pytest

from tests.support.tiny_models import GREEDY, prompt, request, run, tiny_engine
from tokenspool_worker.engines.decoding.continuation import Continuation
from tokenspool_worker.engines.interface import SamplingParams
from tokenspool_worker.engines.transformers.scheduler import PagePool, Scheduler
from tokenspool_worker.engines.transformers.speculation.estimates import StepCost
from tokenspool_worker.engines.transformers.speculation.proposers import NgramProposer
from tokenspool_worker.engines.transformers.speculation.speculator import Speculator

# Few tokens are likely, so that texts repeat themselves and drafts are sometimes right.
NARROW = dict.fromkeys(range(3), 8.0)
SAMPLINGS = [
    GREEDY,
    SamplingParams(seed=1, logit_bias=NARROW),
    SamplingParams(
        seed=2, temperature=0.7, top_p=0.9, logit_bias=NARROW, frequency_penalty=0.1, repetition_penalty=1.1
    ),
]


@pytest.mark.parametrize("kernels", ["native", "plain"])
@pytest.mark.parametrize(
    "settings",
    [
        {"speculation": "ngram", "draft_tokens": 4},
        {"speculation": "draft", "draft": {"seed": 1}, "draft_tokens": 3},
        {"speculation": "auto", "draft": {"seed": 1, "vocab_size": 290, "max_position_embeddings": 64}},
    ],
)
def test_speculation_changes_no_token_and_no_logprob(kernels, settings):
    requests = [request(str(n), prompt(35 + n), 40, sampling=each, logprobs=1) for n, each in enumerate(SAMPLINGS)]
    expected = run(tiny_engine(kernels=kernels)[0], *requests)
    outputs = run(tiny_engine(kernels=kernels, **settings)[0], *requests)
    for output, plain in zip(outputs, expected, strict=True):
        assert output.tokens == plain.tokens
        assert [a.logprob for a in output.logprobs] == pytest.approx([b.logprob for b in plain.logprobs], abs=1e-4)
    if "draft_tokens" in settings:
        accepted, drafted = (sum(each.total(n) for each in outputs) for n in ("accepted_tokens", "drafted_tokens"))
        assert 0 < accepted < drafted


def test_a_draft_model_equal_to_the_target_is_always_right_through_sharing_and_preemption():
    wide = {"head_dim": 128}
    engine, _ = tiny_engine(model=wide, draft=wide, speculation="draft", draft_tokens=5, kv_cache_mb=2, step_tokens=24)
    for batch in range(2):
        requests = [request(str(n), prompt(40 + n), 70, sampling=SamplingParams(seed=n + batch)) for n in range(5)]
        for output in run(engine, *requests):
            assert output.total("accepted_tokens") == output.total("drafted_tokens") > 0
    assert engine.load().cache_use == 0


def test_output_ends_inside_an_accepted_draft():
    engine, _ = tiny_engine(draft={}, speculation="draft", draft_tokens=8)
    whole = request("a", prompt(5), 20, sampling=SamplingParams(seed=3))
    [expected] = run(engine, whole)
    stopped, cut = run(
        engine, replace(whole, end_ids=frozenset({expected.tokens[3]})), replace(whole, id="b", max_tokens=4)
    )
    assert stopped.tokens == cut.tokens == expected.tokens[:4]
    assert [(len(each.updates), each.updates[-1].finish) for each in (stopped, cut)] == [(2, "stop"), (2, "length")]


def test_drafting_stops_below_the_chosen_confidence():
    engine, _ = tiny_engine(draft={}, speculation="draft", draft_tokens=4, draft_confidence=0.9)
    [output] = run(engine, request("a", prompt(5)))
    assert output.total("drafted_tokens") == 0


def draft_lengths(sequences, *, right):
    """Of the last of some steps over looping texts, on a machine where eight tokens cost about as much as one."""
    scheduler, cost = Scheduler(PagePool(4000, 16), step_tokens=4096, prefix_cache=False), StepCost(8)
    cost.observe(1, 0.01)
    speculator = Speculator(scheduler, cost, NgramProposer())
    continuations = {str(n): Continuation(request(str(n), [*range(9)] * 2, 999), 999, None) for n in range(sequences)}
    for continuation in continuations.values():
        scheduler.add(continuation.sequence)
    for step in range(60):
        spans = scheduler.plan()
        drafts = speculator.propose(spans, continuations)
        for span in spans:
            tokens = span.sequence.tokens
            tokens.append(tokens[-9])
            scheduler.advance(span)
            speculator.learn(span.sequence, [tokens[-1] if step % 10 / 10 < right else -1])
    return sum(map(len, drafts.values())) / sequences


def test_draft_length_follows_acceptance():
    assert draft_lengths(1, right=1) > draft_lengths(1, right=0.7) > draft_lengths(1, right=0) == 0


def test_a_compute_bound_batch_gets_no_doubtful_drafts():
    assert draft_lengths(32, right=0.7) == 0
