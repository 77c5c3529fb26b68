"""Embeddings and rerank over HTTP, against sentence-transformers."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
from langchain_openai import OpenAIEmbeddings
from sentence_transformers import CrossEncoder, SentenceTransformer

from tests.api.dialects.clients import openai_client, post, user
from tests.support.fleet import ADMIN_KEY, admin, ok
from tests.support.stack import Stack

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
TEXTS = ["Cats purr.", "Paris is the capital of France.", "naïve café 漢字 😀", "France borders Spain. " * 12]
QUERY = "What is the capital of France?"


@pytest.fixture(scope="module")
def api(tmp_path_factory):
    with Stack(tmp_path_factory.mktemp("encoders")) as stack:
        workers = [stack.worker(model, engine="auto", wait=False) for model in (EMBEDDER, RERANKER)]
        api = stack.api(admin_key=ADMIN_KEY)
        for worker in workers:
            worker.wait_ready()
        yield api


@pytest.fixture(scope="module")
def reference():
    return SentenceTransformer(EMBEDDER, device="cpu")


@pytest.fixture
def client(api):
    with openai_client(api) as client:
        yield client


def vectors(reply):
    return np.array([item["embedding"] for item in reply["data"]])


def test_floats_and_base64_match_the_reference(api, client, reference):
    expected = reference.encode(TEXTS)
    floats = client.embeddings.create(model=EMBEDDER, input=TEXTS, encoding_format="float")
    np.testing.assert_allclose(vectors(floats.to_dict()), expected, atol=1e-4)
    assert floats.usage.prompt_tokens == sum(map(len, reference.tokenizer(TEXTS)["input_ids"]))
    # LangChain leaves the format to the `openai` package, which asks for base64.
    chain = OpenAIEmbeddings(
        model=EMBEDDER, base_url=f"{api.url}/v1", api_key="unused", check_embedding_ctx_length=False
    )
    np.testing.assert_allclose(chain.embed_documents(TEXTS), expected, atol=1e-4)
    assert isinstance(post(api, "/v1/embeddings", input="a", encoding_format="base64")["data"][0]["embedding"], str)


def test_jobs_that_run_together_each_get_their_own_vector(api, reference):
    texts = [f"{number} {TEXTS[number % 4]}" for number in range(24)]
    with ThreadPoolExecutor(12) as pool:
        replies = list(pool.map(lambda text: post(api, "/v1/embeddings", input=text), texts))
    np.testing.assert_allclose(np.concatenate(list(map(vectors, replies))), reference.encode(texts), atol=1e-4)


def test_token_ids_dimensions_and_jobs_agree_with_text(api, reference):
    [expected] = reference.encode(TEXTS[:1])
    by_ids = api.run(input=reference.tokenizer(TEXTS[0])["input_ids"])["result"]
    np.testing.assert_allclose(vectors(by_ids)[0], expected, atol=1e-4)
    [short] = vectors(post(api, "/v1/embeddings", input=TEXTS[0], dimensions=8))
    np.testing.assert_allclose(short, expected[:8] / np.linalg.norm(expected[:8]), atol=1e-3)


def test_a_long_input_is_refused_unless_it_may_be_cut(api, client, reference):
    text = "wool " * 600
    with pytest.raises(openai.BadRequestError, match="602 tokens"):
        client.embeddings.create(model=EMBEDDER, input=text)
    cut = post(api, "/v1/embeddings", input=text, truncate=True)
    np.testing.assert_allclose(vectors(cut), reference.encode([text]), atol=1e-4)


def test_rerank_matches_the_reference_best_first(api):
    logits = CrossEncoder(RERANKER, device="cpu").predict([(QUERY, text) for text in TEXTS])
    results = post(api, "/v1/rerank", query=QUERY, documents=TEXTS)["results"]
    order = list(np.argsort(-logits))
    assert [(result["index"], result["document"]["text"]) for result in results] == [(i, TEXTS[i]) for i in order]
    np.testing.assert_allclose(
        [result["relevance_score"] for result in results], 1 / (1 + np.exp(-logits[order])), rtol=1e-2
    )


def test_rerank_takes_top_n_and_objects_on_every_route(api):
    body = {"query": QUERY, "documents": [{"text": text} for text in TEXTS], "top_n": 1, "return_documents": False}
    for reply in (post(api, "/v1/rerank", **body), post(api, "/v2/rerank", **body), api.run(**body)["result"]):
        assert reply["results"] == [{"index": 1, "relevance_score": pytest.approx(1, abs=0.01)}]


@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("/v1/chat/completions", {"model": EMBEDDER, "messages": user("Hi")}),
        ("/v1/embeddings", {"model": RERANKER, "input": "Hi"}),
        ("/v1/rerank", {"model": EMBEDDER, "query": "Hi", "documents": ["Ho"]}),
    ],
)
def test_the_wrong_kind_of_work_is_a_400(api, route, body):
    response = api.http.post(route, json=body)
    assert (response.status_code, response.json()["error"]["code"]) == (400, "wrong_model_kind")


def test_a_models_default_truncates_for_a_client_that_cannot_ask(api):
    body, config = {"model": EMBEDDER, "input": "word " * 400}, f"/models/{EMBEDDER}/config"
    assert api.http.post("/v1/embeddings", json=body).status_code == 400
    assert ok(admin(api, "PATCH", config, {"truncate": True}))["defaults"] == {"truncate": True}
    try:
        assert post(api, "/v1/embeddings", **body)["usage"]["prompt_tokens"] == 256
        assert api.http.post("/v1/embeddings", json=body | {"truncate": False}).status_code == 400
    finally:
        ok(admin(api, "DELETE", config))
    assert admin(api, "PATCH", f"/models/{RERANKER}/config", {"truncate": True}).status_code == 400


def test_ids_of_openais_tokenizer_get_the_advice_for_langchain(api):
    response = api.http.post("/v1/embeddings", json={"model": EMBEDDER, "input": [[9906, 99999]]})
    assert response.status_code == 400
    assert "check_embedding_ctx_length=False" in response.json()["error"]["message"]
