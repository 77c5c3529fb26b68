"""The Celery worker: one model, one running batch."""
