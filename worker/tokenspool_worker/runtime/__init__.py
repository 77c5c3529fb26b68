"""The running worker: its lifecycle, Celery task, attempts, heartbeat and loops."""
