"""Celery, set up to deliver job ids and nothing more: leases, retries and results are the store's."""

from typing import Any

from celery import Celery

from tokenspool_shared.settings.store import StoreSettings
from tokenspool_shared.store.address import Address


def create_app(settings: StoreSettings) -> Celery:
    address = Address.of(settings)
    transport: dict[str, Any] = {
        # With it on, a Redis restart can crash the worker, and its redelivery would run a long job twice.
        "ack_emulation": False,
        "priority_steps": [0],
        "socket_timeout": settings.redis_timeout + 1,
        "socket_connect_timeout": settings.redis_timeout,
        "health_check_interval": 5,
    }
    if address.scheme == "sentinel":
        transport["master_name"] = address.sentinel_master
        transport["sentinel_kwargs"] = address.sentinel_options(settings.redis_timeout)
    app = Celery("tokenspool", broker=address.broker_url(), set_as_current=False)
    app.conf.update(
        broker_transport_options=transport,
        broker_use_ssl=address.tls or None,
        # A full or demoted Redis answers with errors that pass.
        broker_channel_error_retry=True,
        broker_connection_max_retries=None,
        broker_connection_retry_on_startup=True,
        task_acks_late=True,
        task_ignore_result=True,
        worker_cancel_long_running_tasks_on_connection_loss=False,
        worker_disable_prefetch=True,
        worker_enable_prefetch_count_reduction=False,
        worker_hijack_root_logger=False,
        worker_prefetch_multiplier=1,
        worker_send_task_events=False,
    )
    return app
