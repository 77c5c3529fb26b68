"""The `tokenspool` command. A command's module is imported only when it is chosen, so that the others cost nothing."""

import argparse
import importlib
import os
import signal
import sys
from collections.abc import Sequence

from tokenspool_shared import __version__

COMMANDS = {
    "up": "Run Redis, the API, workers and Flower on this machine.",
    "api": "Run one API process.",
    "worker": "Run one worker.",
    "flower": "Run Flower, Celery's dashboard.",
    "submit": "Submit a prompt as a job.",
    "stream": "Print a job's answer as it is written.",
    "cancel": "Cancel jobs.",
    "chat": "Talk to a model.",
    "batch": "Run every line of a file as a batch.",
    "status": "Show models, queues and workers.",
    "keys": "Make, list and revoke API keys.",
    "quantize": "Save a quantised copy of a model.",
}

EXIT_FAILED = 1
# Starting again would not help, so a supervisor should give up.
EXIT_CANNOT_START = 2


def main(argv: Sequence[str] | None = None) -> int:
    try:
        return _run(list(sys.argv[1:] if argv is None else argv))
    except KeyboardInterrupt:
        print(file=sys.stderr)
        return 128 + signal.SIGINT
    except BrokenPipeError:
        # The reader left, as `head` does. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141


def _run(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="tokenspool", description="Run language models from a durable queue.")
    parser.add_argument("--version", action="version", version=f"tokenspool {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")
    for name, summary in COMMANDS.items():
        commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
    if not argv or argv[0] not in COMMANDS:
        parser.parse_args(argv)
        parser.print_help(sys.stderr)
        return EXIT_CANNOT_START

    from tokenspool_shared.errors import ProblemError, StartError

    name, command_parser = argv[0], commands.choices[argv[0]]
    try:
        command = importlib.import_module(f"tokenspool.commands.{name}")
        command.add_arguments(command_parser)
        status: int = command.run(command_parser.parse_args(argv[1:]))
        sys.stdout.flush()
        return status
    except StartError as error:
        print(f"tokenspool {name}: {error}", file=sys.stderr)
        return EXIT_CANNOT_START
    except ProblemError as error:
        print(f"tokenspool {name}: {error}", file=sys.stderr)
        return EXIT_FAILED
