"""Which URLs a webhook may have."""

from urllib.parse import urlsplit

from tokenspool_shared.errors import Refusal
from tokenspool_shared.settings.bulk import BulkSettings

OUTBOX = "webhooks"


def check_webhook(url: str, settings: BulkSettings) -> None:
    if urlsplit(url).scheme not in ("http", "https"):
        raise Refusal("invalid_value", "webhook must be an http or https URL.", param="webhook")
