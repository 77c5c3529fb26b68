"""Claude Code and Codex from npm, set up as docs/clients.md says, in a home of their own."""

import json
import re
import socket
import subprocess
from contextlib import contextmanager

from tests.support.processes import ROOT
from tests.support.programs import TOOLS, conda_program

MANUAL = (ROOT / "docs/clients.md").read_text()
CLAUDE_CODE_QUIET = {"DISABLE_TELEMETRY": "1", "DISABLE_ERROR_REPORTING": "1", "DISABLE_AUTOUPDATER": "1"}
CODEX_QUIET = [
    "check_for_update_on_startup=false",
    "analytics.enabled=false",
    "feedback.enabled=false",
    *(f'otel.{name}="none"' for name in ("exporter", "trace_exporter", "metrics_exporter")),
    *(f"features.{name}=false" for name in ("apps", "plugins", "remote_plugin", "daemon_auto_start", "daemon_updates")),
]


class Agent:
    """One agent, pointed at one API. It inherits no variable, so it has no account and no other server."""

    def __init__(self, title, package, program, folder, api, model, key):
        self.home = folder / "home"
        self.project = folder / "project"
        self.home.mkdir()
        self.project.mkdir()
        path = f"{conda_program('nodejs', 'node').parent}:/usr/bin:/bin"
        self.env = {"PATH": path, "HOME": str(self.home)}
        self.program = _installed(package, re.search(rf"\| {title} ([\d.]+) \|", MANUAL)[1]) / program
        context = api.http.get(f"/v1/models/{model}").raise_for_status().json()["max_model_len"]
        values = {"MODEL": model, "KEY": key, "131072": str(context), "http://127.0.0.1:8000": api.url}
        block = re.search(rf"## {title}\n.*?```\w+\n(.*?)```", MANUAL, re.DOTALL)[1]
        self.settings = re.sub(rf"\b({'|'.join(values)})\b", lambda match: values[match[0]], block)

    def run(self, *words, timeout=900):
        """The JSON lines that it printed."""
        with _no_other_host() as proxies:
            done = subprocess.run(
                [self.program, *words],
                env=self.env | proxies,
                cwd=self.project,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                timeout=timeout,
            )
        assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
        return [json.loads(line) for line in done.stdout.splitlines()]


class ClaudeCode(Agent):
    def __init__(self, folder, api, model, key="unused"):
        super().__init__("Claude Code", "@anthropic-ai/claude-code", "claude", folder, api, model, key)
        self.env |= dict(re.findall(r"export (\w+)=(.*)", self.settings)) | CLAUDE_CODE_QUIET

    def ask(self, prompt, *flags):
        [outcome] = self.run("--print", prompt, "--output-format", "json", *flags)
        return outcome["result"]


class Codex(Agent):
    def __init__(self, folder, api, model, key="unused"):
        super().__init__("Codex", "@openai/codex", "codex", folder, api, model, key)
        self.env["TOKENSPOOL_API_KEY"] = key
        (self.home / ".codex").mkdir()
        (self.home / ".codex/config.toml").write_text(self.settings)

    def ask(self, prompt):
        quiet = [f"--config={setting}" for setting in CODEX_QUIET]
        events = self.run("exec", "--json", "--strict-config", "--skip-git-repo-check", *quiet, prompt)
        items = [event["item"] for event in events if event["type"] == "item.completed"]
        return [item["text"] for item in items if item["type"] == "agent_message"][-1]


def _installed(package, version):
    """The folder of the package's programs. It is installed once into `.tools/`."""
    prefix = TOOLS / f"{package.rpartition('/')[2]}-{version}"
    if not (prefix / "package-lock.json").exists():
        npm = conda_program("nodejs", "npm")
        command = [npm.with_name("node"), npm, "install", "--no-audit", "--prefix", prefix, f"{package}@{version}"]
        done = subprocess.run(command, capture_output=True, text=True, timeout=280)
        assert done.returncode == 0, f"could not install {package}:\n{done.stderr[-2000:]}"
    return prefix / "node_modules/.bin"


@contextmanager
def _no_other_host():
    """Gives the variables for a proxy that refuses every connection, since its port is held but not listened on."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{held.getsockname()[1]}"
        yield dict.fromkeys(("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY"), url) | {"NO_PROXY": "127.0.0.1"}
