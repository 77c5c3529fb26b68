"""How much of Claude Code's prompts comes from the prefix cache. It counts tokens, so the machine may be busy."""

import tempfile
from pathlib import Path

from bench.figures import Figure
from bench.servers import default_stack
from tests.support.agents import ClaudeCode
from tests.support.fleet import ADMIN_KEY
from tests.support.stack import TOOL_MODEL

TURNS = ["Say hello.", "What is the capital of France?", "And of Italy?", "Thank you."]


def figures():
    with default_stack() as stack, tempfile.TemporaryDirectory() as folder:
        api = stack.api(admin_key=ADMIN_KEY, key=ADMIN_KEY)
        stack.worker(TOOL_MODEL, engine="auto", context=32768, kv_cache_mb=2048)
        api.http.patch(f"/admin/models/{TOOL_MODEL}/config", json={"defaults": {"temperature": 0}}).raise_for_status()
        agent = ClaudeCode(Path(folder), api, TOOL_MODEL)
        # Told of so short a context, it would compact after its first turn.
        del agent.env["CLAUDE_CODE_MAX_CONTEXT_TOKENS"]
        for number, prompt in enumerate(TURNS):
            agent.ask(prompt, *["--continue"] * bool(number))
        first, *later = _requests(api)
        agent.ask("What is two and two?")
        fresh = _requests(api)[1 + len(later)]
    yield Figure("first prompt", first[1], "tokens")
    cached, sent = map(sum, zip(*later, strict=True))
    yield Figure(f"prompts of the next {len(later)} requests", sent, "tokens")
    yield Figure("of those, served from cache", 100 * cached / sent, "%", at_least=95)
    yield Figure("a new conversation's first prompt, served from cache", 100 * fresh[0] / fresh[1], "%", at_least=70)


def _requests(api):
    """The cached tokens and the prompt tokens of each completed request, oldest first."""
    jobs = api.http.get("/v1/jobs", params={"status": "completed", "limit": 1000}).json()["data"]
    return [(job["timings"]["cached_tokens"], job["usage"]["prompt_tokens"]) for job in reversed(jobs)]
