"""A reranker whose score is how often the query occurs in the document."""

from tokenspool_shared.models import ModelInfo
from tokenspool_worker.engines.interface import Encoding, LoadedReranker


class CountingReranker:
    def encode(self, query, documents):
        return [Encoding([document.count(query)]) for document in documents]

    def score(self, batch):
        return [float(each.token_ids[0]) for each in batch]

    def close(self):
        pass


def load(settings):
    info = ModelInfo(kind="rerank", engine="counting", fingerprint="counting", context=512, vocab_size=256)
    return LoadedReranker(info, CountingReranker())
