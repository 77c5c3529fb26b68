"""Names that point at several models."""

import logging
from typing import Annotated

from fastapi import APIRouter, Request
from pydantic import Field

from tokenspool_api.json_bodies import validate
from tokenspool_api.openapi import documented_body
from tokenspool_api.operations.bodies import AdminBody, ModelName, read_body
from tokenspool_api.services import services_of
from tokenspool_shared.errors import Refusal
from tokenspool_shared.frozen import Frozen
from tokenspool_shared.models import Alias

logger = logging.getLogger(__name__)

router = APIRouter(tags=["Admin"])

_EXAMPLES = {"canary": {"models": {"chat-v1": 95, "chat-v2": 5}}}


class AliasBody(AdminBody):
    models: dict[ModelName, Annotated[float, Field(ge=0, le=10**9)]] = Field(
        max_length=64, description="Each model's weight. Its share of the jobs is its weight over their sum."
    )


class _Named(AdminBody):
    name: ModelName


class AliasView(Frozen):
    name: str
    models: dict[str, float]


@router.get("/admin/aliases")
async def list_aliases(request: Request) -> dict[str, list[AliasView]]:
    aliases = await services_of(request).fleet.aliases.all()
    return {"data": [AliasView(name=name, models=alias.models) for name, alias in aliases.items()]}


@router.put("/admin/aliases/{name:path}", openapi_extra=documented_body(AliasBody, examples=_EXAMPLES))
async def set_alias(request: Request, name: str) -> AliasView:
    """Make or replace an alias. Jobs that were already accepted stay with their model."""
    services = services_of(request)
    validate(_Named, {"name": name})
    weights = (await read_body(request, AliasBody)).models
    if not any(weights.values()):
        raise Refusal("invalid_value", "models: give at least one model a weight above 0.", param="models")
    models = [await services.catalog.model(model) for model in weights]
    if len(kinds := {model.info.kind for model in models if model.info}) > 1:
        message = f"models: they must be of one kind, and these are {' and '.join(sorted(kinds))}."
        raise Refusal("invalid_value", message, param="models")
    await services.fleet.aliases.put(name, Alias(models=weights))
    logger.info("Alias set", extra={"alias": name, "models": weights})
    await services.catalog.settle()
    return AliasView(name=name, models=weights)


@router.delete("/admin/aliases/{name:path}")
async def delete_alias(request: Request, name: str) -> AliasView:
    """Answers with what the alias was."""
    services = services_of(request)
    alias = await services.fleet.aliases.get(name)
    if alias is None:
        raise Refusal("alias_not_found", f"There is no alias {name[:200]!r}.", status=404)
    await services.fleet.aliases.put(name, None)
    logger.info("Alias deleted", extra={"alias": name})
    await services.catalog.settle()
    return AliasView(name=name, models=alias.models)
