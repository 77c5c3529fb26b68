"""Loading a model as a worker does, and running it."""

import torch

from tokenspool_shared.settings.model import ModelSettings
from tokenspool_worker.checkpoints.sources import fetch_model
from tokenspool_worker.engines.interface import SamplingParams, SequenceRequest
from tokenspool_worker.engines.transformers.load import load
from tokenspool_worker.engines.transformers.loading.pretrained import load_causal_lm

PROMPT = list(range(40, 70))


def load_model(path, **settings):
    settings = ModelSettings(model=str(path), device="cpu", **settings)
    return load_causal_lm(fetch_model(settings.model, settings), settings)


def load_engine(path, **settings):
    return load(ModelSettings(model=str(path), device="cpu", context=128, slots=2, speculation="off", **settings))


@torch.no_grad()
def logits(model, token_ids=PROMPT):
    return model(torch.tensor([token_ids])).logits[0].float()


def likeness(first, second):
    return torch.cosine_similarity(logits(first), logits(second), dim=-1).mean().item()


def generate(loaded, prompt_ids, count):
    engine, output = loaded.engine, []
    greedy = SamplingParams(temperature=0)
    engine.add(engine.prepare(SequenceRequest("s", prompt_ids, count, sampling=greedy)))
    while len(output) < count:
        for update in engine.step() or ():
            assert update.error is None
            output += update.token_ids
    engine.close()
    return output


def assert_generates_like(loaded, model):
    """The engine's greedy tokens are the model's own, but for near-ties."""
    output = generate(loaded, PROMPT, 8)
    rows = logits(model, PROMPT + output)[len(PROMPT) - 1 : -1]
    assert (rows.max(-1).values - rows[range(len(output)), output]).max() < 0.1 * rows.std()
