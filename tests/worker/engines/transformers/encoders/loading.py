"""Loading an encoder as a worker does, and reading its vectors."""

import numpy as np

from tokenspool_shared.settings.model import ModelSettings
from tokenspool_worker.checkpoints.sources import fetch_model
from tokenspool_worker.engines.transformers.encoders.load import load_encoder


def load(name, **settings):
    settings = ModelSettings(model=str(name), device="cpu", **settings)
    return load_encoder(fetch_model(settings.model, settings, weights=False), settings)


def folder_of(name):
    return str(fetch_model(name, ModelSettings()).folder)


def vectors(embedder, inputs, truncate=True):
    encodings = embedder.encode(inputs, truncate=truncate, dimensions=None)
    return np.stack([np.frombuffer(vector, "<f4") for vector in embedder.embed(encodings)])
