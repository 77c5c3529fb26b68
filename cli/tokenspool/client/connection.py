"""Where the API is, and how to log in."""

import os
from typing import Any

import httpx

from tokenspool_shared import __version__
from tokenspool_shared.loopback import is_loopback

DEFAULT_URL = "http://127.0.0.1:8000"


def http_options(url: str | None, api_key: str | None, timeout: float) -> dict[str, Any]:
    """The arguments of an httpx client. What is not given comes from `TOKENSPOOL_URL` and `TOKENSPOOL_API_KEY`."""
    base_url = _base_url(url or os.environ.get("TOKENSPOOL_URL") or DEFAULT_URL)
    key = (os.environ.get("TOKENSPOOL_API_KEY", "") if api_key is None else api_key).strip()
    if not key.isprintable():
        raise ValueError("The API key holds a line break or another control character.")
    headers = {"User-Agent": f"tokenspool/{__version__}"} | ({"Authorization": f"Bearer {key}"} if key else {})
    return {
        "base_url": base_url,
        "headers": {name: value.encode() for name, value in headers.items()},
        "timeout": timeout,
        # Each open stream and wait holds a connection, so a bounded pool would block the cancel that ends one.
        "limits": httpx.Limits(max_connections=None, max_keepalive_connections=32),
        # A proxy cannot reach this machine's loopback.
        "mounts": {f"all://{base_url.netloc.decode()}": None} if is_loopback(base_url.host) else {},
    }


def _base_url(url: str) -> httpx.URL:
    """Also takes `HOST:PORT`, and the URL ending in `/v1` that OpenAI's clients want."""
    text = url.strip().rstrip("/").removesuffix("/v1")
    try:
        parsed = httpx.URL(text if "://" in text else f"http://{text}")
    except httpx.InvalidURL as error:
        raise ValueError(f"The API's URL is not valid: {error}.") from None
    if parsed.scheme not in ("http", "https") or not parsed.host or (parsed.port or 0) > 65535:
        raise ValueError(f"The API's URL must look like {DEFAULT_URL}.")
    return parsed
