"""Which model a request means."""

import time

from tokenspool_shared.errors import Refusal
from tokenspool_shared.requests import Kind, wrong_kind
from tokenspool_shared.settings.api import ApiSettings
from tokenspool_shared.store.database import AsyncDatabase
from tokenspool_shared.store.fleet import FleetStore, KnownModel

_FRESH_S = 1.0


class Catalog:
    """Answers from a copy up to a second old, but never refuses without looking again."""

    def __init__(self, database: AsyncDatabase, settings: ApiSettings) -> None:
        self._fleet = FleetStore(database)
        self._settings = settings
        self._models: dict[str, KnownModel] = {}
        self._read_at = float("-inf")

    async def models(self) -> list[KnownModel]:
        models = await self._fleet.models(self._settings.models)
        self._models, self._read_at = {model.name: model for model in models}, time.monotonic()
        return models

    def is_declared(self, name: str) -> bool:
        return name in self._settings.models

    async def resolve(self, name: str | None, kind: Kind) -> KnownModel:
        if time.monotonic() - self._read_at < _FRESH_S:
            try:
                return self._find(name, kind)
            except Refusal:
                pass
        await self.models()
        return self._find(name, kind)

    def not_found(self, name: str) -> Refusal:
        known = ", ".join(other for other in self._models if other != name) or "none yet"
        message = f"The model {name[:200]!r} is unknown. Known models: {known}."
        return Refusal("model_not_found", message, param="model", status=404)

    def _find(self, name: str | None, kind: Kind) -> KnownModel:
        if not name:
            return self._only_choice(kind)
        model = self._models.get(name)
        if model is None:
            raise self.not_found(name)
        if model.info and model.info.kind != kind:
            raise wrong_kind(name, model.info.kind, kind)
        return model

    def _only_choice(self, kind: Kind) -> KnownModel:
        able = {name: model for name, model in self._models.items() if not model.info or model.info.kind == kind}
        if self._settings.default_model in able:
            return able[self._settings.default_model]
        if len(able) == 1:
            return able.popitem()[1]
        if able:
            raise Refusal("model_required", f"Name a model, one of: {', '.join(able)}.", param="model")
        if len(self._models) == 1:
            return self._find(next(iter(self._models)), kind)
        known = ", ".join(self._models) or "none yet"
        message = f"No known model can serve this request. Known models: {known}."
        raise Refusal("model_not_found", message, param="model", status=404)
