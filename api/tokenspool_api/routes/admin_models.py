"""A model's stored config, reloading it and retiring it."""

import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from fastapi import APIRouter, FastAPI, Request, Response

from tokenspool_api.json_bodies import json_response
from tokenspool_api.openapi import documented_body
from tokenspool_api.operations.bodies import read_object
from tokenspool_api.operations.config_change import ConfigChange
from tokenspool_api.operations.reloads import Reloads
from tokenspool_api.operations.waiting import RESPOND_ASYNC, result_of
from tokenspool_api.services import Services, services_of
from tokenspool_shared.errors import Refusal
from tokenspool_shared.frozen import Frozen
from tokenspool_shared.models import ModelConfig, Reload

logger = logging.getLogger(__name__)


@asynccontextmanager
async def _duties(app: FastAPI) -> AsyncIterator[None]:
    services: Services = app.state.services
    services.housekeeping.repeat("reloads", 0.25, Reloads(services.fleet).advance)
    services.housekeeping.repeat("retired models", 1, services.fleet.fail_retired)
    yield


router = APIRouter(tags=["Admin"], lifespan=_duties)

_EXAMPLES = {"change": {"defaults": {"temperature": 0.2}, "load": {"slots": 16}}, "remove": {"load": {"slots": None}}}


class ConfigView(Frozen):
    """`reload_required` says that some worker runs with other load options than a reload would give it."""

    model: str
    defaults: dict[str, Any]
    load: dict[str, Any]
    reload_required: bool


class ReloadView(Frozen):
    """`reloaded` counts the workers that run the new load, and `pending` those still to take their turn."""

    id: str
    model: str
    status: str
    reloaded: int
    pending: int
    error: str | None


class RetiredModel(Frozen):
    id: str
    object: str = "model"
    deleted: bool = True
    failed_jobs: int


async def _config_view(services: Services, model: str, config: ModelConfig | None) -> ConfigView:
    config = config or ModelConfig()
    workers = [worker for worker in await services.fleet.workers() if worker.model == model]
    return ConfigView(
        model=model,
        defaults=config.defaults.model_dump(mode="json", exclude_none=True),
        load=config.load,
        reload_required=any(worker.needs_reload(config.load) for worker in workers if worker.state != "draining"),
    )


def _reload_view(model: str, reload: Reload) -> ReloadView:
    done, pending = len(reload.done), len(reload.pending)
    return ReloadView(
        id=reload.id, model=model, status=reload.status, reloaded=done, pending=pending, error=reload.error
    )


@router.get("/admin/models/{model:path}/config")
async def get_config(request: Request, model: str) -> ConfigView:
    services = services_of(request)
    await services.catalog.model(model)
    return await _config_view(services, model, await services.fleet.configs.get(model))


@router.patch("/admin/models/{model:path}/config", openapi_extra=documented_body(ModelConfig, examples=_EXAMPLES))
async def change_config(request: Request, model: str) -> ConfigView:
    """`null` removes a value. Defaults hold from the next job on, and load options from a worker's next load."""
    services = services_of(request)
    change = ConfigChange.parse(await read_object(request))
    change.check_against((await services.catalog.model(model)).info)
    if change.load:
        await Reloads(services.fleet).check_idle(model)
    config = await services.fleet.configs.update(model, change.applied_to)
    logger.info("Config changed", extra={"model": model, "fields": [*change.defaults, *change.load]})
    return await _config_view(services, model, config)


@router.delete("/admin/models/{model:path}/config")
async def reset_config(request: Request, model: str) -> ConfigView:
    """Back to the workers' flags and neutral sampling."""
    services = services_of(request)
    await services.catalog.model(model)
    await Reloads(services.fleet).check_idle(model)
    await services.fleet.configs.put(model, None)
    logger.info("Config reset", extra={"model": model})
    return await _config_view(services, model, None)


@router.post(
    "/admin/models/{model:path}/reload",
    response_model=ReloadView,
    responses={202: {"model": ReloadView, "description": "The reload goes on."}},
    openapi_extra={"parameters": [RESPOND_ASYNC]},
)
async def reload_model(request: Request, model: str) -> Response:
    """Reload its workers one at a time. A failed load stops it, and brings back the old load options."""
    services = services_of(request)
    await services.catalog.model(model)
    reloads = Reloads(services.fleet)
    started = await reloads.start(model)
    reload = await result_of(request, lambda: reloads.wait(model, started)) or started
    if reload.error:
        raise Refusal("load_failed", f"{reload.error} The old load options are back.", status=422)
    return json_response(_reload_view(model, reload), 200 if reload.finished else 202)


@router.get("/admin/models/{model:path}/reload")
async def get_reload(request: Request, model: str) -> ReloadView:
    """The latest reload: `running`, `restoring`, `completed` or `failed`."""
    services = services_of(request)
    await services.catalog.model(model)
    if reload := await services.fleet.reloads.get(model):
        return _reload_view(model, reload)
    raise Refusal("reload_not_found", f"The model {model!r} has not been reloaded.", status=404)


@router.delete("/admin/models/{model:path}")
async def retire_model(request: Request, model: str) -> RetiredModel:
    """Refuse its new jobs, fail its queued ones and forget its config. Running jobs finish."""
    services = services_of(request)
    await services.catalog.model(model)
    if aliases := [name for name, alias in services.catalog.aliases.items() if alias.models.get(model)]:
        message = f"The model {model!r} serves the alias {', '.join(aliases)}. Change or delete that first."
        raise Refusal("model_in_use", message, status=409)
    await Reloads(services.fleet).check_idle(model)
    queued = await services.fleet.retire(model)
    logger.info("Model retired", extra={"model": model, "queued": queued})
    while await services.fleet.fail_retired() and not services.relay.draining:
        pass
    await services.catalog.settle()
    return RetiredModel(id=model, failed_jobs=queued)
