"""Standard Webhooks signatures under each owner's own secret, and the route that gives an owner that secret."""

import base64
import hmac

from fastapi import APIRouter, Request, Response

from tokenspool_api.http.gate import caller_of
from tokenspool_shared.frozen import Frozen
from tokenspool_shared.settings.bulk import BulkSettings
from tokenspool_shared.store.webhooks.store import WebhookStore


async def owner_key(owner: str, settings: BulkSettings, store: WebhookStore) -> bytes:
    """One owner's key tells nothing of the root, and so nothing of another's key."""
    chosen = settings.webhook_root_secret
    root = chosen.get_secret_value().encode() if chosen else await store.root_secret()
    return hmac.digest(root, f"webhook:{owner}".encode(), "sha256")


def signed_headers(key: bytes, message_id: str, timestamp: int, body: bytes) -> dict[str, str]:
    signature = hmac.digest(key, f"{message_id}.{timestamp}.".encode() + body, "sha256")
    return {
        "webhook-id": message_id,
        "webhook-timestamp": str(timestamp),
        "webhook-signature": f"v1,{base64.b64encode(signature).decode()}",
    }


class WebhookSecret(Frozen):
    secret: str


def router(store: WebhookStore, settings: BulkSettings) -> APIRouter:
    router = APIRouter(tags=["Webhooks"])

    @router.get("/v1/webhooks/secret")
    async def get_webhook_secret(request: Request, response: Response) -> WebhookSecret:
        """Give it to a Standard Webhooks library. Each owner has their own."""
        key = await owner_key(caller_of(request).owner, settings, store)
        response.headers["Cache-Control"] = "no-store"
        return WebhookSecret(secret=f"whsec_{base64.b64encode(key).decode()}")

    return router
