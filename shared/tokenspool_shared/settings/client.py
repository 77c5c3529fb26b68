"""What the client commands read."""

from pydantic import Field, SecretStr

from tokenspool_shared.settings.base import Settings


class ClientSettings(Settings):
    url: str = Field("http://127.0.0.1:8000", description="The API that client commands call.")
    api_key: SecretStr | None = Field(None, description="The key that client commands send.")
