"""The secret that signs a caller's webhooks."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from fastapi import APIRouter, FastAPI, Request, Response

from tokenspool_api.callers import caller_of
from tokenspool_api.services import Services, services_of
from tokenspool_api.webhooks.courier import Courier
from tokenspool_api.webhooks.guard import AddressGuard
from tokenspool_api.webhooks.sender import Sender, direct_transport
from tokenspool_api.webhooks.signing import owner_key, spell_secret
from tokenspool_shared.frozen import Frozen
from tokenspool_shared.store.webhooks.store import WebhookStore


@asynccontextmanager
async def _lifespan(app: FastAPI) -> AsyncIterator[None]:
    services: Services = app.state.services
    settings = services.settings
    courier = Courier(
        services, Sender(AddressGuard(settings.webhook_allow), direct_transport(), settings.webhook_timeout)
    )
    services.housekeeping.repeat("webhooks", 0.5, courier.round)
    services.housekeeping.keep("webhook news", courier.listen)
    yield


router = APIRouter(tags=["Webhooks"], lifespan=_lifespan)


class WebhookSecret(Frozen):
    secret: str


@router.get("/v1/webhooks/secret")
async def get_webhook_secret(request: Request, response: Response) -> WebhookSecret:
    """Give it to a Standard Webhooks library. Each owner has their own."""
    services = services_of(request)
    key = await owner_key(caller_of(request).owner, services.settings, WebhookStore(services.database))
    response.headers["Cache-Control"] = "no-store"
    return WebhookSecret(secret=spell_secret(key))
