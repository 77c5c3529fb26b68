"""Where logs go, and in what form."""

from pathlib import Path
from typing import Literal

from pydantic import Field

from tokenspool_shared.settings.base import Settings


class LogSettings(Settings):
    log_level: Literal["debug", "info", "warning", "error"] = Field("info", description="The least level logged.")
    log_format: Literal["auto", "json", "text"] = Field("auto", description="`auto` is text on a terminal, else JSON.")
    log_file: Path | None = Field(None, description="Also log to this file, as JSON.")
    log_file_mb: float = Field(100, gt=0, description="The size at which the log file is rotated.")
    log_file_count: int = Field(5, ge=1, description="How many rotated log files are kept.")
