"""Turning a model's files into a transformers model on its devices."""
