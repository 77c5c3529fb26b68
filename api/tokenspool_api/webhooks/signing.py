"""Standard Webhooks signatures, under a secret of each owner's own."""

import base64
import hmac

from tokenspool_shared.settings.bulk import BulkSettings
from tokenspool_shared.store.webhooks.store import WebhookStore


async def owner_key(owner: str, settings: BulkSettings, store: WebhookStore) -> bytes:
    """One owner's key tells nothing of the root, and so nothing of another's key."""
    chosen = settings.webhook_root_secret
    root = chosen.get_secret_value().encode() if chosen else await store.root_secret()
    return hmac.digest(root, f"webhook:{owner}".encode(), "sha256")


def spell_secret(key: bytes) -> str:
    return f"whsec_{base64.b64encode(key).decode()}"


def signed_headers(key: bytes, message_id: str, timestamp: int, body: bytes) -> dict[str, str]:
    signature = hmac.digest(key, f"{message_id}.{timestamp}.".encode() + body, "sha256")
    return {
        "webhook-id": message_id,
        "webhook-timestamp": str(timestamp),
        "webhook-signature": f"v1,{base64.b64encode(signature).decode()}",
    }
