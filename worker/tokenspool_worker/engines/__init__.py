"""Engines turn token ids into token ids. They know nothing of Redis, Celery or text."""
