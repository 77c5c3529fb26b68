"""The running worker: its Celery task, attempts, heartbeat, writer and batch loops."""
