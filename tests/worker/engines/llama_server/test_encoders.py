from contextlib import closing

import numpy as np
import pytest
import torch

from tests.worker.engines.conformance.children import children_named
from tests.worker.engines.conformance.setups import LLAMA_SERVER
from tests.worker.engines.llama_server.tiny_bert import CONTEXT, token_ids, write_tiny_bert
from tokenspool_shared.errors import Refusal
from tokenspool_shared.settings.model import ModelSettings
from tokenspool_worker.engines.registry import load_model

pytestmark = pytest.mark.engines

TEXTS = ["a b c", "z", "q r s t u v w x y", "b a", "k " * (CONTEXT - 2)]


def serve(path, kind):
    model = write_tiny_bert(path, rerank=kind == "rerank")
    loaded = load_model(ModelSettings(model=str(path), llama_server=LLAMA_SERVER, device="cpu", threads=1, slots=2))
    with closing(loaded.engine), torch.no_grad():
        assert (loaded.info.kind, loaded.info.context) == (kind, CONTEXT)
        yield loaded.engine, model


@pytest.fixture
def embedder(tmp_path):
    yield from serve(tmp_path / "bert.gguf", "embed")


@pytest.fixture
def reranker(tmp_path):
    yield from serve(tmp_path / "bert.gguf", "rerank")


def test_vectors_are_the_stock_models(embedder):
    engine, model = embedder
    encodings = engine.encode([*TEXTS, token_ids("a b c")], truncate=False, dimensions=None)
    vectors = engine.embed(encodings)
    for text, encoding, vector in zip([*TEXTS, "a b c"], encodings, vectors, strict=True):
        assert encoding.token_ids == token_ids(text)
        expected = model.bert(torch.tensor([token_ids(text)])).last_hidden_state[0].mean(0)
        assert np.frombuffer(vector, "<f4") == pytest.approx((expected / expected.norm()).numpy(), abs=0.005)
    short = np.frombuffer(engine.shorten(vectors[0], 8), "<f4")
    assert (len(short), np.linalg.norm(short)) == (8, pytest.approx(1))


def test_a_long_input_is_refused_or_cut_within_its_frame(embedder):
    engine, _ = embedder
    with pytest.raises(Refusal, match=f"Input 1 has 102 tokens, past this model's {CONTEXT}"):
        engine.encode(["a", "k " * 100], truncate=False, dimensions=None)
    [cut] = engine.encode(["k " * 100], truncate=True, dimensions=None)
    assert cut.token_ids == token_ids("k " * (CONTEXT - 2))
    for inputs, dimensions in (([[9999]], None), ([[]], None), (["\ud800"], None), (["a"], 65)):
        with pytest.raises(Refusal):
            engine.encode(inputs, truncate=False, dimensions=dimensions)


def test_embedding_waits_out_a_restart(embedder):
    engine, _ = embedder
    encodings = engine.encode(["a b"], truncate=False, dimensions=None)
    before = engine.embed(encodings)
    children_named("llama-server")[0].kill()
    assert engine.embed(encodings) == before


def test_scores_are_the_stock_models_for_pairs_of_several_jobs(reranker):
    engine, model = reranker
    pairs = [("a b", text) for text in TEXTS[:4]] + [("x", "y z"), ("x", "k " * (CONTEXT - 4))]
    batch = engine.encode("a b", TEXTS[:4]) + engine.encode("x", ["y z", "k " * 500])
    assert [len(each.token_ids) for each in batch] == [len(token_ids(*pair)) for pair in pairs]
    # llama.cpp gives both texts the first token type.
    expected = [model(torch.tensor([token_ids(*pair)])).logits.sigmoid().item() for pair in pairs]
    assert engine.score(batch) == pytest.approx(expected, abs=0.005)
