"""What a worker finds on a real card, and models that are loaded from their files onto the device."""

from contextlib import closing

import numpy as np
import pytest
import torch
from transformers import BertConfig, BertForSequenceClassification, BertTokenizer

from tests.support.device import DEVICE
from tests.support.tiny_models import request, run
from tests.worker.engines.conformance.fixtures import stock, tiny  # noqa: F401
from tests.worker.engines.conformance.stepper import PROMPT
from tests.worker.engines.transformers.encoders.conftest import tiny_bert  # noqa: F401
from tests.worker.engines.transformers.encoders.loading import vectors
from tokenspool_shared.settings.model import ModelSettings
from tokenspool_worker.engines.registry import load_model
from tokenspool_worker.engines.support.cuda import gpu_problem, usable_gpus
from tokenspool_worker.runtime.gpus import Gpus

pytestmark = pytest.mark.gpu
needs_cuda = pytest.mark.needs("CUDA", present=DEVICE == "cuda")
TEXTS = ["a cat", "the queue never loses a job", "b"]


def load(folder, **settings):
    return load_model(ModelSettings(**{"model": str(folder), "engine": "transformers", "device": DEVICE} | settings))


@needs_cuda
def test_the_card_is_usable_and_reports_its_memory():
    assert (usable_gpus()[0], gpu_problem()) == (0, None)
    card = Gpus().read()[0]
    assert 0 <= card.memory_used_bytes < card.memory_total_bytes


@pytest.mark.parametrize(
    "settings",
    [
        {},
        pytest.param({"device": "auto"}, marks=needs_cuda),
        pytest.param({"device": "auto", "engine_option": {"device_map": "auto"}}, marks=needs_cuda),
    ],
    ids=str,
)
def test_a_checkpoint_is_loaded_onto_the_device(tiny, stock, settings):  # noqa: F811
    loaded = load(tiny, **settings)
    with closing(loaded.engine):
        assert loaded.info.device.startswith(DEVICE)
        stock.assert_greedy(PROMPT, run(loaded.engine, request("one", PROMPT))[0].tokens)


def test_embeddings_equal_the_plain_kernels_on_a_cpu(tiny_bert):  # noqa: F811
    ours, plain = load(tiny_bert), load(tiny_bert, device="cpu", kernels="plain")
    assert ours.info.device.startswith(DEVICE)
    np.testing.assert_allclose(vectors(ours.engine, TEXTS), vectors(plain.engine, TEXTS), atol=1e-4)


def test_rerank_scores_equal_the_plain_kernels_on_a_cpu(tiny_bert, tmp_path):  # noqa: F811
    BertTokenizer.from_pretrained(tiny_bert).save_pretrained(tmp_path)
    torch.manual_seed(0)
    config = BertConfig.from_pretrained(tiny_bert, num_labels=1, initializer_range=0.5)
    BertForSequenceClassification(config).save_pretrained(tmp_path)
    ours, plain = (
        loaded.engine.score(loaded.engine.encode("cat", TEXTS))
        for loaded in (load(tmp_path), load(tmp_path, device="cpu", kernels="plain"))
    )
    assert len(set(plain)) == len(TEXTS)
    assert ours == pytest.approx(plain, abs=1e-4)
