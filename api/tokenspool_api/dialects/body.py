"""What the bodies of all protocols share."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, model_validator

from tokenspool_shared.errors import Refusal
from tokenspool_shared.requests import JobRequest, Priority
from tokenspool_shared.settings.limits import LimitSettings
from tokenspool_shared.store.jobs.store import JobStore

T = TypeVar("T")
# Checking stops at the first bad item, or a long list would cost one error for each.
Items = Annotated[list[T], Field(fail_fast=True)]
# Known parameters that cannot be honoured, each with the values that ask for nothing.
Unsupported = Mapping[str, tuple[Any, ...]]


def unsupported(param: str, advice: str = "Leave it out.") -> Refusal:
    return Refusal("unsupported_parameter", f"`{param}` is not supported as given. {advice}", param=param)


def check_limit(param: str, count: int, limit: int, unit: str) -> None:
    if count > limit:
        raise Refusal("limit_exceeded", f"`{param}` asks for {count} {unit}, and the limit is {limit}.", param=param)


class Body(BaseModel):
    """JSON from a client. Types are strict, but `null` means absent and 100.0 is 100. Unknown fields are ignored."""

    model_config = ConfigDict(strict=True, frozen=True, extra="ignore", protected_namespaces=())

    refused: ClassVar[Unsupported] = {}
    # Where this object sits in a request, for naming what is refused.
    path: ClassVar[str] = ""

    @model_validator(mode="before")
    @classmethod
    def _read(cls, value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        fields, refused = {}, cls.refused
        for name, item in value.items():
            if item is None:
                continue
            if name in refused and item not in refused[name]:
                raise unsupported(cls.path + name)
            fields[name] = int(item) if type(item) is float and item.is_integer() and abs(item) < 2**63 else item
        return cls.respell(fields)

    @classmethod
    def respell(cls, fields: dict[str, Any]) -> dict[str, Any]:
        """Move other spellings to this body's own fields. Nothing has been checked yet."""
        return fields


class JobBody(Body):
    """A body that becomes one job. `dialect` is stored with the job, and picks how its result is spelt."""

    dialect: ClassVar[str]

    model: str | None = Field(None, description="May be left out where there is a default or only one choice.")
    priority: Priority | None = Field(None, description="`normal` by default.")
    timeout: float | None = Field(None, gt=0, le=10**9, description="Seconds from submit until the job expires.")
    webhook: str | None = Field(None, max_length=2048, description="A URL that gets the finished job.")
    metadata: dict[str, str] = Field({}, description="Returned as given.")
    background: bool = Field(False, description="Keep the job running if the client of a synchronous route leaves.")

    async def resolved(self, jobs: JobStore, owner: str | None) -> Self:
        """This body with whatever it names of `owner`'s earlier jobs read in. It comes before `to_request`."""
        return self

    @abstractmethod
    async def to_request(self, limits: LimitSettings) -> JobRequest:
        """Translate, or raise `Refusal`."""

    def options(self) -> dict[str, Any]:
        """What the reply's spelling depends on, to be stored with the job."""
        return {}
