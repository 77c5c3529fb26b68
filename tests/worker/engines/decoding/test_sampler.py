import numpy as np
import pytest
import torch
from scipy.stats import chisquare
from transformers import MinPLogitsWarper, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from tokenspool_worker.engines.decoding.logits import logprob_of
from tokenspool_worker.engines.decoding.sampler import Sampler
from tokenspool_worker.engines.interface import SamplingParams

LOGITS = np.random.default_rng(0).normal(scale=2, size=700).astype(np.float32)
DRAWS = 6000


@pytest.mark.parametrize("varied", ["position", "seed"])
@pytest.mark.parametrize(
    ("params", "warpers"),
    [
        ({}, []),
        ({"temperature": 0.6}, [TemperatureLogitsWarper(0.6)]),
        ({"top_k": 9}, [TopKLogitsWarper(9)]),
        ({"top_p": 0.6}, [TopPLogitsWarper(0.6)]),
        ({"min_p": 0.1}, [MinPLogitsWarper(0.1)]),
        (
            {"temperature": 1.5, "top_k": 50, "top_p": 0.8, "min_p": 0.15},
            [TemperatureLogitsWarper(1.5), TopKLogitsWarper(50), TopPLogitsWarper(0.8), MinPLogitsWarper(0.15)],
        ),
    ],
)
def test_draws_follow_the_distribution_that_transformers_defines(params, warpers, varied):
    scores = torch.tensor(LOGITS, dtype=torch.float64)[None]
    for warper in warpers:
        scores = warper(None, scores)
    expected = DRAWS * scores[0].softmax(0).numpy()
    keys = [(1, n) if varied == "position" else (n, 1) for n in range(DRAWS)]
    draws = [Sampler(SamplingParams(seed=seed, **params), 0, []).pick(LOGITS, position) for seed, position in keys]
    counts = np.bincount(draws, minlength=len(LOGITS))
    assert not counts[expected == 0].any()
    common = expected >= 10
    rest = [(counts[~common].sum(), expected[~common].sum())] if expected[~common].any() else []
    observed, wanted = zip(*zip(counts[common], expected[common], strict=True), *rest, strict=True)
    assert chisquare(observed, wanted).pvalue > 0.001


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "params",
    [{"temperature": 1e-300}, {"temperature": 2e-5}, {"top_p": 1e-300}, {"top_p": 0}, {"min_p": 1}, {"top_k": 1}],
)
def test_extreme_settings_give_the_likeliest_token(params):
    assert Sampler(SamplingParams(**params), 0, []).pick(LOGITS, 0) == LOGITS.argmax()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "params", [{"repetition_penalty": 1e-300}, {"logit_bias": {3: float("inf"), 4: -1e300}, "temperature": 0.01}]
)
def test_extreme_adjustments_do_not_overflow(params):
    assert LOGITS[3] > 0
    assert Sampler(SamplingParams(**params), 0, [3]).pick(LOGITS, 0) == 3


@pytest.mark.parametrize(
    ("params", "expected"),
    [({"presence_penalty": 0.9}, 0), ({"presence_penalty": 1.1}, 1), ({"frequency_penalty": 0.6}, 1)],
)
def test_presence_counts_an_output_token_once_frequency_each_time_and_neither_the_prompt(params, expected):
    sampler = Sampler(SamplingParams(temperature=0, **params), 0, [1, 1])
    sampler.record(0)
    sampler.record(0)
    assert sampler.pick(np.array([3, 2, 1.9], np.float32), 0) == expected


def test_a_mask_outranks_a_bias():
    sampler = Sampler(SamplingParams(logit_bias={5: -100, 6: 100}), 0, [])
    assert sampler.pick(LOGITS, 0, np.arange(len(LOGITS)) == 5) == 5


def test_logprobs_are_finite_and_sorted():
    logprob = logprob_of(np.array([0, -np.inf, np.log(3)], np.float32), 1, 20)
    assert logprob.logprob == -9999
    assert [token for token, _ in logprob.top] == [2, 0, 1]
    assert np.exp(logprob.top[0][1]) == pytest.approx(0.75)
