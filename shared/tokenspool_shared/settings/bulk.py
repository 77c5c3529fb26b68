"""Files, batches and webhooks."""

from pydantic import Field

from tokenspool_shared.settings.base import Settings


class BulkSettings(Settings):
    max_file_bytes: int = Field(200 * 2**20, ge=1, description="The largest uploaded file.")
    max_batch_lines: int = Field(50_000, ge=1, description="The most lines in a batch.")
    batch_ttl: float = Field(7 * 24 * 3600, ge=1, description="Seconds that a batch and its files are kept.")
