"""One or many prompts, as text or as token ids."""

from typing import Annotated, cast

from pydantic import Field

from tokenspool_api.dialects.body import Items
from tokenspool_shared.errors import Refusal
from tokenspool_shared.requests import Prompt

TokenIds = Items[Annotated[int, Field(ge=0, lt=2**31)]]
Prompts = str | Items[str] | TokenIds | Items[TokenIds]


def as_list(given: Prompts, param: str) -> list[Prompt]:
    if isinstance(given, str):
        return [given]
    if not given or [] in given:
        raise Refusal("invalid_value", f"`{param}` has an empty list. Send text or token ids.", param=param)
    return cast("list[Prompt]", [given] if isinstance(given[0], int) else given)
