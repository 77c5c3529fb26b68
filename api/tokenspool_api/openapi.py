"""OpenAPI for routes that read their own bodies, which they do to enforce the limits before parsing."""

from collections.abc import Mapping
from typing import Any

from fastapi import FastAPI
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

_REFERENCE = "#/components/schemas/{model}"
STREAMS: dict[str, Any] = {"responses": {"200": {"content": {"text/event-stream": {}}}}}
_bodies: dict[type[BaseModel], None] = {}


def documented_body(*models: type[BaseModel], examples: Mapping[str, Any], streams: bool = False) -> dict[str, Any]:
    """A route's `openapi_extra`."""
    _bodies.update(dict.fromkeys(models))
    choices = [{"$ref": _REFERENCE.format(model=model.__name__)} for model in models]
    content = {
        "schema": choices[0] if len(choices) == 1 else {"anyOf": choices},
        "examples": {name: {"value": value} for name, value in examples.items()},
    }
    return {"requestBody": {"required": True, "content": {"application/json": content}}} | (STREAMS if streams else {})


def install_openapi(app: FastAPI) -> None:
    generate = app.openapi

    def with_bodies() -> dict[str, Any]:
        if not app.openapi_schema:
            _, schemas = models_json_schema([(model, "validation") for model in _bodies], ref_template=_REFERENCE)
            known = generate().setdefault("components", {}).setdefault("schemas", {})
            known.update(schemas["$defs"] | known)
        return generate()

    app.openapi = with_bodies  # type: ignore[method-assign]
