import random

import numpy as np
import pytest
import torch

from tests.support.tiny_models import prompt, request, run, tiny_engine
from tokenspool_worker.engines.decoding.logits import Logits
from tokenspool_worker.engines.decoding.sampler import Draw, Sampler, pick_all
from tokenspool_worker.engines.interface import SamplingParams

VOCAB = 700
CHOICES = {
    "temperature": [0, 2e-5, 0.7, 1, 100],
    "top_k": [0, 1, 9, 2**31 - 1],
    "top_p": [0, 1e-300, 0.6, 0.95, 1],
    "min_p": [0, 0.1, 1],
    "repetition_penalty": [1e-300, 0.5, 1.3, 100],
    "presence_penalty": [-2, 0.5],
    "frequency_penalty": [-2, 0.5],
    "logit_bias": [{3: 4.0, 699: 6.0}, {3: float("inf"), 4: -1e300}],
}


def random_draw(row, names):
    dice = random.Random(row)
    params = SamplingParams(seed=row, **{name: dice.choice(CHOICES[name]) for name in names if dice.random() < 0.4})
    sampler = Sampler(params, row % 3, dice.choices(range(VOCAB), k=200))
    return Draw(row, dice.randrange(5000), sampler.after(dice.choices(range(VOCAB), k=200)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("names", [list(CHOICES), ["temperature", "min_p"]])
def test_a_batch_draws_what_each_sampler_draws_alone(names, dtype):
    logits = torch.from_numpy(np.random.default_rng(0).normal(scale=2, size=(900, VOCAB))).to(dtype)
    before = logits.clone()
    draws = [random_draw(row, names) for row in range(899, 0, -2)]
    expected = {each.row: each.sampler.pick(logits[each.row].float().numpy(), each.position) for each in draws}
    assert pick_all(logits, draws) == expected
    assert torch.equal(logits, before)


def test_a_row_that_is_not_numbers_harms_no_other():
    logits = torch.tensor([[float("nan")] * 3, [0.0, 99.0, 0.0]])
    sampler = Sampler(SamplingParams(top_p=0.5, top_k=2), 0, [])
    assert pick_all(logits, [Draw(0, 0, sampler), Draw(1, 0, sampler)])[1] == 1


def test_an_engine_on_a_device_gives_the_same_text_without_fetching_rows(monkeypatch):
    samplings = [
        SamplingParams(temperature=0),
        SamplingParams(temperature=0, repetition_penalty=1.05),
        SamplingParams(seed=1, temperature=0.2, top_k=20, top_p=0.9),
        SamplingParams(seed=2, temperature=0.3, frequency_penalty=0.5, logit_bias={7: 8, 8: 8}),
    ]
    requests = [request(str(n), prompt(9, n) * 3, 40, sampling=each) for n, each in enumerate(samplings)]
    expected = [output.tokens for output in run(tiny_engine(kernels="plain")[0], *requests)]
    engine, _ = tiny_engine(kernels="plain", speculation="ngram", draft_tokens=3, step_tokens=24)
    monkeypatch.setattr(Logits, "on_device", property(lambda logits: logits.values))
    monkeypatch.delattr(Logits, "rows")
    outputs = run(engine, *requests)
    assert [output.tokens for output in outputs] == expected
    assert 0 < outputs[3].total("accepted_tokens") < outputs[3].total("drafted_tokens")
