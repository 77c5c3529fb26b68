"""What `tokenspool up` prints when everything is ready."""

import json
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

_EXAMPLES: dict[str, tuple[str, dict[str, Any]]] = {
    "generate": (
        "/v1/chat/completions",
        {"messages": [{"role": "user", "content": "Why is the sky blue?"}], "max_tokens": 64, "stream": True},
    ),
    "embed": ("/v1/embeddings", {"input": "Why is the sky blue?"}),
    "rerank": ("/v1/rerank", {"query": "Why is the sky blue?", "documents": ["Air scatters light.", "Cats purr."]}),
}


def welcome(url: str, places: Mapping[str, object], example: str) -> str:
    rows = {"API": f"{url}/v1", "Console": f"{url}/", "API docs": f"{url}/docs", **places}
    table = "\n".join(f"  {name:10} {place}" for name, place in rows.items() if place)
    return f"\nTokenspool is ready. Ctrl-C stops it.\n\n{table}\n\nTry it:\n\n  {example}\n"


def curl_line(url: str, model: str, kind: str | None, *, needs_key: bool, key_file: Path | None) -> str:
    """The line names where a key is, and never holds one."""
    route, body = _EXAMPLES.get(kind or "", _EXAMPLES["generate"])
    key = f"$(cat {shlex.quote(str(key_file))})" if key_file else "$TOKENSPOOL_API_KEY"
    login = f' -H "Authorization: Bearer {key}"' if needs_key else ""
    data = shlex.quote(json.dumps({"model": model} | body))
    return f"curl -N {shlex.quote(url + route)}{login} -H 'Content-Type: application/json' -d {data}"
