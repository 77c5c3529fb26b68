"""Key and channel names, spelt as in `scripts/library/keys.lua`."""


def key(kind: str, name: str | None = None) -> str:
    return f"tokenspool:{kind}" if name is None else f"tokenspool:{kind}:{name}"
