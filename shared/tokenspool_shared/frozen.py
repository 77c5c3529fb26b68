"""The base of every value that crosses a process boundary."""

from pydantic import BaseModel, ConfigDict


class Frozen(BaseModel):
    """An immutable value. It ignores unknown fields, so that neighbouring releases can read each other's data."""

    model_config = ConfigDict(frozen=True, extra="ignore", protected_namespaces=())

    def to_json(self) -> str:
        return self.model_dump_json(exclude_none=True)
