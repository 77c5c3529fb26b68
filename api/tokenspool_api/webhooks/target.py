"""Which URLs a webhook may have."""

import httpx

from tokenspool_api.webhooks.guard import AddressGuard, ForbiddenAddress
from tokenspool_shared.errors import Refusal
from tokenspool_shared.settings.bulk import BulkSettings

OUTBOX = "webhooks"


def _host_of(url: str) -> str | None:
    try:
        parsed = httpx.URL(url)
        host = parsed.raw_host.decode("ascii")
        host.encode("idna")
    except (httpx.InvalidURL, ValueError):
        return None
    is_usable = parsed.scheme in ("http", "https") and (parsed.port is None or 0 < parsed.port < 2**16)
    return host if is_usable and "%" not in host else None


def check_webhook(url: str, settings: BulkSettings) -> None:
    """Refuse what is sure to fail. What a name resolves to is checked at each delivery.

    The URL may hold a password, so no message repeats it.
    """
    if not (host := _host_of(url)):
        raise Refusal("invalid_value", "webhook must be an http or https URL with a valid host.", param="webhook")
    try:
        AddressGuard(settings.webhook_allow).check(host)
    except ForbiddenAddress as error:
        raise Refusal("webhook_forbidden", f"webhook: {error}", param="webhook") from None
