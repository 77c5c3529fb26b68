"""An embedder whose vector is the input's length and the sum of its bytes."""

import struct

from tokenspool_shared.models import ModelInfo
from tokenspool_worker.engines.interface import Encoding, LoadedEmbedder


class CountingEmbedder:
    def encode(self, inputs, *, truncate, dimensions):
        return [Encoding(list(text.encode())) for text in inputs]

    def embed(self, batch):
        return [struct.pack("<2f", len(each.token_ids), sum(each.token_ids)) for each in batch]

    def close(self):
        pass


def load(settings):
    info = ModelInfo(kind="embed", engine="counting", fingerprint="counting", context=512, vocab_size=256)
    return LoadedEmbedder(info, CountingEmbedder())
