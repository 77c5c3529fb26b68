"""`tokenspool chat`: a conversation in the terminal."""

import argparse
import importlib
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from tokenspool.client import ApiError, Client, JobFailed
from tokenspool.connect import add_client_flags, connected
from tokenspool.main import EXIT_FAILED
from tokenspool.request_flags import add_request_flags, request_shape
from tokenspool.terminal import check_ending, note, print_json, print_stream
from tokenspool_shared.requests import PRIORITIES


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--priority", choices=PRIORITIES, help="Default: normal.")
    add_request_flags(parser, choose_kind=False)
    add_client_flags(parser)


def run(args: argparse.Namespace) -> int:
    shape = request_shape(args)
    messages, status = shape.opening(), 0
    with connected(args) as client:
        for line in _lines():
            if line == "/reset":
                messages = shape.opening()
                continue
            asked = [*messages, {"role": "user", "content": line}]
            try:
                answer = _answer(client, asked, shape.parameters, as_json=args.json)
            except (ApiError, JobFailed) as error:
                if isinstance(error, ApiError) and error.status in (401, 403, 404):
                    raise
                note(f"{error} That message is left out of the conversation.")
                status = EXIT_FAILED
            else:
                messages = [*asked, {"role": "assistant", "content": answer}]
    return status


def _lines() -> Iterator[str]:
    if at_terminal := sys.stdin.isatty():
        with suppress(ImportError):
            importlib.import_module("readline")  # Gives `input` editing and history.
        note("Ctrl-C stops an answer, /reset forgets the conversation, and Ctrl-D or /exit leaves.")
    with suppress(EOFError):
        while (line := input("> " if at_terminal else "").strip()) not in ("/exit", "/quit"):
            if line:
                yield line


def _answer(client: Client, messages: list[dict[str, Any]], parameters: dict[str, Any], *, as_json: bool) -> str:
    job = client.submit(messages, extra=parameters)
    try:
        job = client.wait(job) if as_json else print_stream(client.stream(job), as_json=False)
    except KeyboardInterrupt:
        job = client.cancel(job)
        if not sys.stdin.isatty():
            raise
        return job.text
    if as_json:
        print_json(job.model_dump(mode="json"))
    check_ending(job)
    return job.text
