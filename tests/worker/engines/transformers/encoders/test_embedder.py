from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from sentence_transformers import SentenceTransformer

from tests.worker.engines.transformers.encoders.loading import folder_of, load, vectors
from tokenspool_shared.errors import Refusal

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
TEXTS = ["A cat sits.", "", "  Größe, 東京 and 🙂\n", "[SEP] [PAD] in the text", "The queue never loses a job. " * 60]


@pytest.fixture(scope="module")
def loaded():
    return load(MODEL)


def test_vectors_equal_those_of_sentence_transformers(loaded):
    peer = SentenceTransformer(folder_of(MODEL), device="cpu")
    np.testing.assert_allclose(vectors(loaded.engine, TEXTS), peer.encode(TEXTS), atol=1e-5)
    assert (loaded.info.kind, loaded.info.context, loaded.info.hidden_size) == ("embed", 256, 384)
    assert loaded.info.fingerprint


def test_a_vector_does_not_depend_on_its_neighbours(loaded):
    np.testing.assert_allclose(vectors(loaded.engine, TEXTS[:1])[0], vectors(loaded.engine, TEXTS[:4])[0], atol=1e-5)


def test_token_ids_are_taken_as_they_are(loaded):
    [encoding] = loaded.engine.encode(["hello"], truncate=False, dimensions=None)
    assert loaded.engine.encode([list(encoding.token_ids), "hello"], truncate=False, dimensions=None) == [encoding] * 2


def test_the_context_is_filled_to_the_last_token(loaded):
    full = loaded.engine.encode(["a " * 254, [5] * 256], truncate=False, dimensions=None)
    assert [len(encoding.token_ids) for encoding in full] == [256, 256]
    assert loaded.engine.encode(["a " * 300, [5] * 300], truncate=True, dimensions=None) == full


@pytest.mark.parametrize(
    ("inputs", "dimensions", "code", "message"),
    [
        (["a", "a " * 255], None, "context_length_exceeded", "Input 1 has 257 tokens.*at most 256"),
        ([[5] * 257], None, "context_length_exceeded", "Input 0 has 257 tokens"),
        (["a", [30522]], None, "invalid_value", "Input 1 has the token id 30522"),
        ([[-1]], None, "invalid_value", "token id -1"),
        ([[]], None, "invalid_value", "no tokens"),
        (["\ud800"], None, "invalid_value", "not valid Unicode"),
        (["a"], 385, "invalid_value", "1 to 384"),
        (["a"], 0, "invalid_value", "1 to 384"),
    ],
)
def test_bad_input_is_refused_before_it_joins_a_batch(loaded, inputs, dimensions, code, message):
    with pytest.raises(Refusal, match=message) as refused:
        loaded.engine.encode(inputs, truncate=False, dimensions=dimensions)
    assert refused.value.problem.code == code


def test_a_shortened_vector_has_unit_length_again(loaded):
    [full] = vectors(loaded.engine, ["hello"])
    short = np.frombuffer(loaded.engine.shorten(full.tobytes(), 64), "<f4")
    np.testing.assert_allclose(short, full[:64] / np.linalg.norm(full[:64]), atol=1e-6)


def test_threads_may_encode_at_once(loaded):
    def encode(turn):
        return loaded.engine.encode(TEXTS[:4], truncate=turn % 2 == 0, dimensions=None)

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(encode, range(64))) == [encode(0)] * 64
