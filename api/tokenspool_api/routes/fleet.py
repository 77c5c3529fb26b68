"""The models and the workers."""

from typing import Any

from fastapi import APIRouter, Request

from tokenspool_api.services import services_of
from tokenspool_shared.store.fleet import KnownModel
from tokenspool_shared.workers import WorkerReport

router = APIRouter(tags=["Operations"])


def _model_view(model: KnownModel) -> dict[str, Any]:
    return {
        "id": model.name,
        "object": "model",
        "created": 0,
        "owned_by": "tokenspool",
        "kind": model.info.kind if model.info else None,
        "max_model_len": model.info.context if model.info else None,
        "workers": model.workers,
        "queued": model.queued,
        "running": model.running,
    }


@router.get("/v1/models")
async def list_models(request: Request) -> dict[str, Any]:
    """Every known model, with how many workers are ready for it."""
    return {"object": "list", "data": [_model_view(model) for model in await services_of(request).catalog.models()]}


@router.get("/v1/models/{model:path}")
async def get_model(request: Request, model: str) -> dict[str, Any]:
    catalog = services_of(request).catalog
    for known in await catalog.models():
        if known.name == model:
            return _model_view(known)
    raise catalog.not_found(model)


@router.get("/v1/workers")
async def list_workers(request: Request) -> dict[str, list[WorkerReport]]:
    return {"data": await services_of(request).fleet.workers()}
