"""Tokenspool runs language models from a durable queue."""
