"""Who may use the API."""

from pydantic import Field, SecretStr

from tokenspool_shared.settings.base import CommaList, Settings


class AccessSettings(Settings):
    api_keys: CommaList[SecretStr] = Field([], description="Keys that open the API, separated by commas.")
    admin_key: SecretStr | None = Field(None, description="The key that opens `/admin` and everything else.")
    no_auth: bool = Field(False, description="Allow listening beyond loopback without any key.")
    allowed_origins: CommaList[str] = Field([], description="Web origins that may call the API.")
