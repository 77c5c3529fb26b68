import argparse
import subprocess
import sys

import pytest

from tests.cli.running import run
from tokenspool.main import COMMANDS
from tokenspool.terminal.settings_flags import add_settings_flags, flag_name, settings_from
from tokenspool_shared.settings.api import ApiSettings
from tokenspool_shared.settings.worker import WorkerSettings

HELP_FOR_ALL = """
import contextlib, sys
from tokenspool.main import COMMANDS, main
for words in [[], *([name] for name in COMMANDS)]:
    with contextlib.suppress(SystemExit):
        main([*words, "--help"])
print(*sys.modules)
"""


def test_no_help_imports_torch_or_a_server():
    output = subprocess.check_output([sys.executable, "-c", HELP_FOR_ALL], text=True)
    assert all(f"usage: tokenspool {name}" in output for name in COMMANDS)
    assert not set(output.splitlines()[-1].split()) & {"torch", "transformers", "celery", "fastapi"}


@pytest.mark.parametrize(("command", "cls"), [("api", ApiSettings), ("worker", WorkerSettings)])
def test_every_setting_is_a_flag_of_its_service_and_of_up(command, cls):
    expected = {flag_name(name) for name in cls.model_fields if name != "profiles"}
    for help_text in (run(command, "--help").out, run("up", "--help").out):
        assert expected <= set(help_text.replace(",", " ").split())


def test_switches_lists_and_tables_are_read_from_flags():
    parser = argparse.ArgumentParser()
    add_settings_flags(parser, WorkerSettings, ApiSettings)
    words = "--no-prefix-cache --no-auth --engine-option a=1 --engine-option b=x,y --models a,b --models c"
    args = parser.parse_args(words.split())
    worker, api = (settings_from(cls, args).model_dump(exclude_unset=True) for cls in (WorkerSettings, ApiSettings))
    assert worker == {"prefix_cache": False, "engine_option": {"a": 1, "b": "x,y"}}
    assert api == {"no_auth": True, "models": ["a", "b", "c"]}


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("", "usage: tokenspool"),
        ("launch", "invalid choice"),
        ("api --port 99999", "Invalid setting port = '99999' (from --port)"),
        ("worker", "Give --model"),
        ("up --slots 0", "Invalid setting slots"),
        ("status --url ftp://host", "URL must look like"),
        ("submit hi --temperature nan", "invalid number value"),
        ("submit hi --param top_k", "KEY=VALUE"),
        ("submit hi --schema missing.json", "Cannot read missing.json"),
        ("submit", "The prompt is empty"),
    ],
)
def test_a_mistake_is_named_and_exits_with_2(words, message):
    assert message in run(*words.split(), status=2).err
