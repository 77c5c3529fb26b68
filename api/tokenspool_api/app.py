"""The FastAPI application."""

import asyncio
import importlib
import pkgutil
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any

from fastapi import FastAPI
from starlette.types import ASGIApp

from tokenspool_api import routes
from tokenspool_api.errors import ErrorReply, install_error_handlers
from tokenspool_api.gate import Gate
from tokenspool_api.openapi import install_openapi
from tokenspool_api.services import Services
from tokenspool_shared import __version__
from tokenspool_shared.settings.api import ApiSettings
from tokenspool_shared.store.database import StoreUnavailable


class _GatedApp(FastAPI):
    def build_middleware_stack(self) -> ASGIApp:
        """The gate stands outside even the handler of failures, so that a 500 is counted and gets its CORS headers."""
        services: Services = self.state.services
        return Gate(super().build_middleware_stack(), services.policy, services.request_counts)

    def openapi(self) -> dict[str, Any]:
        schema = super().openapi()
        schema.setdefault("components", {})["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
        schema["security"] = [{"key": []}, {}]
        return schema


@asynccontextmanager
async def _lifespan(app: FastAPI) -> AsyncIterator[None]:
    services: Services = app.state.services
    lease = services.settings.lease
    services.housekeeping.keep("subscriber", services.subscriber.run)
    services.housekeeping.repeat("sweep", lease / 12, partial(services.jobs.sweep, lease))
    services.housekeeping.repeat("request counts", 1, services.request_counts.flush)
    yield
    await services.housekeeping.stop()
    with suppress(StoreUnavailable, TimeoutError):
        await asyncio.wait_for(services.request_counts.flush(), 0.5)
    await services.database.close()


def create_app(settings: ApiSettings) -> FastAPI:
    app = _GatedApp(
        title="Tokenspool",
        version=__version__,
        summary="Language models, run from a durable queue.",
        lifespan=_lifespan,
        responses={"default": {"model": ErrorReply, "description": "An error."}},
        redoc_url=None,
        swagger_ui_oauth2_redirect_url=None,
    )
    app.state.services = services = Services(settings)
    services.request_counts.learn(app.routes)
    for module in pkgutil.iter_modules(routes.__path__):
        router = importlib.import_module(f"{routes.__name__}.{module.name}").router
        app.include_router(router)
        services.request_counts.learn(router.routes)
    install_error_handlers(app)
    install_openapi(app)
    return app
