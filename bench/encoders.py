"""Embeddings and rerank through the queue, against sentence-transformers in this process."""

import random
import time
from functools import partial

from sentence_transformers import CrossEncoder, SentenceTransformer

from bench.figures import Figure, alternate
from bench.servers import default_stack
from bench.traffic import ledger

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
QUERY = "Who shipped honey?"
TEXTS = 2000


def _rate(work, number):
    rng = random.Random(number)
    texts = [ledger(rng, rng.randint(1, 4)) for _ in range(TEXTS)]
    start = time.perf_counter()
    work(texts)
    return TEXTS / (time.perf_counter() - start)


def figures():
    embedder, reranker = SentenceTransformer(EMBEDDER), CrossEncoder(RERANKER)
    with default_stack() as stack:
        api = stack.api()
        for model in (EMBEDDER, RERANKER):
            stack.worker(model, engine="auto")

        def post(route, **body):
            return api.http.post(route, json=body).raise_for_status().json()

        pairs = {
            "embeddings": (lambda texts: post("/v1/embeddings", input=texts), embedder.encode),
            "rerank": (lambda texts: post("/v1/rerank", query=QUERY, documents=texts), partial(reranker.rank, QUERY)),
        }
        for name, (ours, peer) in pairs.items():
            rates = alternate({"ours": partial(_rate, ours), "peer": partial(_rate, peer)})
            yield Figure(f"{name} / sentence-transformers", rates["ours"], "texts/s", rates["peer"], at_least=0.9)
