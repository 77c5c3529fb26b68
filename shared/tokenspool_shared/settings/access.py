"""Who may use the API."""

import re

from pydantic import Field, SecretStr, field_validator

from tokenspool_shared.requests import Priority
from tokenspool_shared.settings.base import CommaList, Settings

_ORIGIN = re.compile(r"\*|[a-z][a-z0-9+.-]*://[^/?#*@\s]+")
_USUAL_PORT = re.compile(r"^(http://.*):80$|^(https://.*):443$")


class AccessSettings(Settings):
    api_keys: CommaList[SecretStr] = Field([], description="Keys that open the API, separated by commas.")
    admin_key: SecretStr | None = Field(None, description="The key that opens `/admin` and everything else.")
    metrics_key: SecretStr | None = Field(None, description="A key that opens `/metrics` and nothing else.")
    public_metrics: bool = Field(False, description="Serve `/metrics` without any key.")
    no_auth: bool = Field(False, description="Allow listening beyond loopback without any key.")
    allowed_origins: CommaList[str] = Field([], description="Web origins that may call the API, or `*`.")
    allowed_hosts: CommaList[str] = Field(
        [],
        description="Names besides loopback's that a keyless API answers to. Once set, it holds on any address.",
    )
    owner_requests_per_minute: int | None = Field(
        None, ge=1, description="The most requests a minute, for an owner with no limit of its own."
    )
    owner_max_queued: int | None = Field(
        None, ge=1, description="The most queued jobs, for an owner with no limit of its own."
    )
    owner_max_priority: Priority = Field(
        "high", description="The highest priority, for an owner with no limit of its own."
    )

    @field_validator("admin_key", "metrics_key")
    @classmethod
    def _blank_is_no_key(cls, key: SecretStr | None) -> SecretStr | None:
        text = key.get_secret_value().strip() if key else ""
        return SecretStr(text) if text else None

    @field_validator("allowed_origins")
    @classmethod
    def _as_browsers_write_them(cls, origins: list[str]) -> list[str]:
        written = [_USUAL_PORT.sub(r"\1\2", origin.lower().rstrip("/")) for origin in origins]
        for origin in written:
            if not _ORIGIN.fullmatch(origin):
                raise ValueError(f"{origin!r} is no origin. Write a scheme and a host, as in https://app.example.com")
        return written
