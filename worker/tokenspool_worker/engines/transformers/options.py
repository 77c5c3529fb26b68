"""The engine options that belong to the KV cache."""

from dataclasses import dataclass

from tokenspool_shared.errors import StartError
from tokenspool_shared.settings.model import ModelSettings


@dataclass(frozen=True, slots=True)
class CacheOptions:
    int8: bool = False
    # By default, whatever suits the attention kernel.
    page_size: int | None = None

    @classmethod
    def of(cls, settings: ModelSettings) -> "CacheOptions":
        dtype = settings.engine_option.get("kv_cache_dtype", "auto")
        if dtype not in ("auto", "int8"):
            raise StartError(f"The engine option kv_cache_dtype is {dtype!r}. Use auto or int8.")
        page_size = settings.engine_option.get("page_size")
        if page_size is not None and (type(page_size) is not int or not 1 <= page_size <= 4096):
            raise StartError(f"The engine option page_size is {page_size!r}. Use a whole number from 1 to 4096.")
        return cls(dtype == "int8", page_size)
