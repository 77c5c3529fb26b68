"""The base of every group of settings."""

from typing import Annotated, Any, TypeVar

from pydantic import BeforeValidator
from pydantic_settings import BaseSettings, NoDecode, PydanticBaseSettingsSource, SettingsConfigDict

T = TypeVar("T")


def _split(value: Any) -> Any:
    return [part.strip() for part in value.split(",") if part.strip()] if isinstance(value, str) else value


CommaList = Annotated[list[T], NoDecode, BeforeValidator(_split)]


class Settings(BaseSettings):
    """A group of settings. Constructing one reads no variable and no file; `load_settings` does that."""

    model_config = SettingsConfigDict(
        frozen=True, extra="forbid", env_prefix="TOKENSPOOL_", protected_namespaces=(), hide_input_in_errors=True
    )

    @classmethod
    def settings_customise_sources(
        cls,
        settings_cls: type[BaseSettings],
        init_settings: PydanticBaseSettingsSource,
        env_settings: PydanticBaseSettingsSource,
        dotenv_settings: PydanticBaseSettingsSource,
        file_secret_settings: PydanticBaseSettingsSource,
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        return (init_settings,)
