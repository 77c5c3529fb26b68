"""Small named values that an operator edits, each kept as JSON in one hash."""

from collections.abc import Callable
from typing import Generic, TypeVar

from tokenspool_shared.frozen import Frozen
from tokenspool_shared.store.core import Script, key
from tokenspool_shared.store.database import AsyncDatabase

F = TypeVar("F", bound=Frozen)

_SWAP = Script[bool | None]("fleet.access.swap")


class Table(Generic[F]):
    def __init__(self, database: AsyncDatabase, kind: str, value_type: type[F]) -> None:
        self.kind = kind
        self._database = database
        self._parse = value_type.model_validate_json

    async def get(self, name: str) -> F | None:
        stored = await self._database.command("HGET", key(self.kind), name)
        return self._parse(stored) if stored else None

    async def all(self) -> dict[str, F]:
        stored = await self._database.command("HGETALL", key(self.kind))
        return {name.decode(): self._parse(value) for name, value in sorted(stored.items())}

    async def put(self, name: str, value: F | None) -> None:
        await self.update(name, lambda _: value)

    async def update(self, name: str, change: Callable[[F | None], F | None]) -> F | None:
        """Store what `change` makes of the present value, or remove it for None. No concurrent change is lost."""
        while True:
            stored = await self._database.command("HGET", key(self.kind), name) or b""
            value = change(self._parse(stored) if stored else None)
            new = value.to_json() if value else ""
            if await self._database.run(_SWAP, {"kind": self.kind, "name": name}, stored, new):
                return value
