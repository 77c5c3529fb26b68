"""The FastAPI application."""

import importlib
import pkgutil
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial

from fastapi import FastAPI

from tokenspool_api import routes
from tokenspool_api.errors import ErrorReply, install_error_handlers
from tokenspool_api.openapi import install_openapi
from tokenspool_api.services import Services
from tokenspool_shared import __version__
from tokenspool_shared.settings.api import ApiSettings


@asynccontextmanager
async def _lifespan(app: FastAPI) -> AsyncIterator[None]:
    services: Services = app.state.services
    lease = services.settings.lease
    services.housekeeping.keep("subscriber", services.subscriber.run())
    services.housekeeping.repeat("sweep", lease / 12, partial(services.jobs.sweep, lease))
    yield
    await services.housekeeping.stop()
    await services.database.close()


def create_app(settings: ApiSettings) -> FastAPI:
    app = FastAPI(
        title="Tokenspool",
        version=__version__,
        summary="Language models, run from a durable queue.",
        lifespan=_lifespan,
        responses={"default": {"model": ErrorReply, "description": "An error."}},
        redoc_url=None,
    )
    app.state.services = Services(settings)
    for module in pkgutil.iter_modules(routes.__path__):
        app.include_router(importlib.import_module(f"{routes.__name__}.{module.name}").router)
    install_error_handlers(app)
    install_openapi(app)
    return app
