"""Packs batch lines into files that the API takes: each for one route, and within its default limits."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, field

from tokenspool.bulk.items import Item

MOST_LINES = 50_000
_MOST_BYTES = 190 * 10**6


@dataclass
class Part:
    """`source_lines` holds, for each line of `content`, the line of the user's file that it came from."""

    url: str
    content: bytearray = field(default_factory=bytearray)
    source_lines: list[int] = field(default_factory=list)


def pack(items: Iterable[Item], most_lines: int = MOST_LINES) -> list[Part]:
    parts: list[Part] = []
    filling: dict[str, Part] = {}
    for item in items:
        if item.body is None:
            continue
        request = {"custom_id": item.custom_id, "method": "POST", "url": item.url, "body": item.body}
        # A lone surrogate goes back to the JSON escape that it came from.
        encoded = json.dumps(request, ensure_ascii=False).encode("utf-8", "backslashreplace") + b"\n"
        part = filling.get(item.url)
        if not part or len(part.source_lines) >= most_lines or len(part.content) + len(encoded) > _MOST_BYTES:
            parts.append(part := Part(item.url))
            filling[item.url] = part
        part.content += encoded
        part.source_lines.append(item.line)
    return parts
