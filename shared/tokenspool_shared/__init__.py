"""What the API, the workers and the client agree on: models, settings and the store."""

__version__ = "0.1.0"
