"""Probes."""

from fastapi import APIRouter, Request

from tokenspool_api.services import services_of
from tokenspool_shared.errors import Refusal

router = APIRouter(tags=["Operations"])


@router.get("/health")
async def health() -> dict[str, str]:
    """200 while the process runs."""
    return {"status": "ok"}


@router.get("/ready")
async def ready(request: Request) -> dict[str, str]:
    """200 when Redis answers, and 503 when it does not or the process is stopping."""
    services = services_of(request)
    if services.relay.draining:
        raise Refusal("server_stopping", "This API process is stopping.", status=503, retry_after=1)
    await services.database.command("PING")
    return {"status": "ok"}
