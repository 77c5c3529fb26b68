"""Draining a worker, and switching it to another model."""

import logging
import secrets
from typing import Any

from fastapi import APIRouter, Request, Response
from pydantic import Field

from tokenspool_api.json_bodies import json_response
from tokenspool_api.openapi import documented_body
from tokenspool_api.operations import commands
from tokenspool_api.operations.bodies import AdminBody, ModelName, read_body
from tokenspool_api.operations.waiting import RESPOND_ASYNC, result_of
from tokenspool_api.services import services_of
from tokenspool_shared.errors import Refusal
from tokenspool_shared.workers import Command, WorkerReport

logger = logging.getLogger(__name__)

router = APIRouter(tags=["Admin"])

_GOES_ON: dict[int | str, dict[str, Any]] = {202: {"model": WorkerReport, "description": "The worker is at it."}}


class LoadBody(AdminBody):
    model: ModelName | None = Field(None, description="As for `--model`. By default, the present model again.")
    served_name: ModelName | None = Field(None, description="The name that requests use. By default, `model`.")


async def _carry_out(request: Request, name: str, command: Command) -> Response:
    fleet = services_of(request).fleet
    worker = await commands.find_worker(fleet, name)
    await commands.send(fleet, worker, command)
    logger.info("Worker told to %s", command.action, extra={"worker": worker.name, "model": command.model})
    report = await result_of(request, lambda: commands.outcome(fleet, worker, command))
    return json_response(report or worker, 200 if report else 202)


@router.post(
    "/admin/workers/{name:path}/drain",
    response_model=WorkerReport,
    responses=_GOES_ON,
    openapi_extra={"parameters": [RESPOND_ASYNC]},
)
async def drain_worker(request: Request, name: str) -> Response:
    """Hand its jobs to other workers. It takes no more until it is told to load."""
    return await _carry_out(request, name, Command(id=secrets.token_hex(8), action="drain"))


@router.post(
    "/admin/workers/{name:path}/load",
    response_model=WorkerReport,
    responses=_GOES_ON,
    openapi_extra=documented_body(LoadBody, examples={"switch": {"model": "HuggingFaceTB/SmolLM2-360M-Instruct"}})
    | {"parameters": [RESPOND_ASYNC]},
)
async def load_worker(request: Request, name: str) -> Response:
    """Hand its jobs over and load a model. If that fails, the old model is loaded again."""
    body = await read_body(request, LoadBody)
    if body.served_name and not body.model:
        raise Refusal("missing_parameter", "model is required with served_name.", param="model")
    command = Command(id=secrets.token_hex(8), action="load", model=body.model, served_name=body.served_name)
    return await _carry_out(request, name, command)
