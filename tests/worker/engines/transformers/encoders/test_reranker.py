import itertools

import numpy as np
import pytest
import torch
from sentence_transformers import CrossEncoder
from transformers import AutoTokenizer

from tests.worker.engines.transformers.encoders.loading import folder_of, load

MODEL = "cross-encoder/ms-marco-MiniLM-L6-v2"


def test_scores_equal_those_of_sentence_transformers():
    query = "How many people live in Berlin?"
    documents = ["Berlin has 3.5 million inhabitants.", "Bananas are yellow.", "", "Berlin has museums. " * 200]
    loaded = load(MODEL)
    scores = loaded.engine.score(loaded.engine.encode(query, documents))
    peer = CrossEncoder(folder_of(MODEL), device="cpu", activation_fn=torch.nn.Sigmoid())
    np.testing.assert_allclose(scores, peer.predict([(query, document) for document in documents]), rtol=1e-3)
    assert 1 > scores[0] > 0.9 > 0.1 > scores[1] > 0
    assert (loaded.info.kind, loaded.info.context) == ("rerank", 512)


@pytest.mark.parametrize("context", [12, 13])
def test_pairs_are_cut_as_the_tokenizer_cuts_them(context):
    reranker = load(MODEL, context=context).engine
    tokenizer = AutoTokenizer.from_pretrained(folder_of(MODEL))
    texts = [" ".join("abcdefghijklmnop"[:length]) for length in range(16)]
    for query, document in itertools.product(texts, texts):
        [ours] = reranker.encode(query, [document])
        theirs = tokenizer([query], [document], truncation="longest_first", max_length=context)
        assert ([ours.token_ids], [ours.type_ids]) == (theirs.input_ids, theirs.token_type_ids), (query, document)
