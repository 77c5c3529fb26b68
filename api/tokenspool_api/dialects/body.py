"""What the bodies of all protocols share."""

from abc import abstractmethod
from typing import Any, ClassVar

from pydantic import BaseModel, ConfigDict, Field, model_validator

from tokenspool_shared.requests import JobRequest, Priority
from tokenspool_shared.settings.limits import LimitSettings


class Body(BaseModel):
    """JSON from a client: types are checked strictly, `null` means absent, and unknown fields are ignored."""

    model_config = ConfigDict(strict=True, frozen=True, extra="ignore", protected_namespaces=())

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, value: Any) -> Any:
        return {name: item for name, item in value.items() if item is not None} if isinstance(value, dict) else value


class JobBody(Body):
    """A body that becomes one job. `dialect` is stored with the job, and picks how its result is spelt."""

    dialect: ClassVar[str]

    model: str | None = Field(None, description="May be left out where there is a default or only one choice.")
    priority: Priority | None = Field(None, description="`normal` by default.")
    timeout: float | None = Field(None, gt=0, le=10**9, description="Seconds from submit until the job expires.")
    webhook: str | None = Field(None, max_length=2048, description="A URL that gets the finished job.")
    metadata: dict[str, str] = Field({}, description="Returned as given.")
    background: bool = Field(False, description="Keep the job running if the client of a synchronous route leaves.")

    @abstractmethod
    async def to_request(self, limits: LimitSettings) -> JobRequest:
        """Translate, or raise `Refusal`."""

    def options(self) -> dict[str, Any]:
        """What the reply's spelling depends on, to be stored with the job."""
        return {}
