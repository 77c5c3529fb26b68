"""The commands about jobs: `submit`, `stream`, `cancel`, `chat` and `status`."""

import argparse
import importlib
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from tokenspool.client import ApiError, Client, JobFailed
from tokenspool.terminal import EXIT_FAILED
from tokenspool.terminal.client_flags import add_client_flags, add_request_flags, connected, number, request_shape
from tokenspool.terminal.files import piped_words, read_text
from tokenspool.terminal.printing import (
    check_outcome,
    note,
    print_answer,
    print_json,
    print_stream,
    print_table,
    print_text,
)
from tokenspool_shared.errors import StartError
from tokenspool_shared.requests import PRIORITIES
from tokenspool_shared.workers import WorkerReport


def submit(parser: argparse.ArgumentParser, words: list[str]) -> int:
    parser.add_argument("prompt", nargs="*", help="By default, or for `-`, standard input.")
    follow = parser.add_mutually_exclusive_group()
    follow.add_argument("-w", "--wait", action="store_true", help="Print the answer instead of the job's id.")
    follow.add_argument("-s", "--stream", action="store_true", help="Print the answer as it is written.")
    parser.add_argument("--priority", choices=PRIORITIES, help="Default: normal.")
    parser.add_argument("--timeout", type=number, metavar="SECONDS", help="The job expires after this long.")
    parser.add_argument("--webhook", metavar="URL", help="Gets the finished job.")
    parser.add_argument("--idempotency-key", metavar="KEY", help="Repeating the command then makes no second job.")
    add_request_flags(parser)
    add_client_flags(parser)
    args = parser.parse_args(words)

    shape = request_shape(args)
    body = shape.content(_prompt(args.prompt)) | shape.parameters
    body |= {name: value for name in ("timeout", "webhook") if (value := getattr(args, name)) is not None}
    with connected(args) as client:
        job = client.submit(idempotency_key=args.idempotency_key, extra=body)
        try:
            if args.stream:
                job = print_stream(client.stream(job), as_json=args.json)
            elif args.wait:
                job = client.wait(job)
        except KeyboardInterrupt:
            note(f"\nThe job goes on. Use `tokenspool stream {job.id}` or `tokenspool cancel {job.id}`.")
            raise
        if args.json and not args.stream:
            print_json(job.model_dump(mode="json"))
        elif args.wait:
            print_answer(job)
        elif not args.stream:
            print(job.id)
        if args.stream or args.wait:
            check_outcome(job)
    return 0


def _prompt(words: list[str]) -> str:
    """Joins the words into a prompt. `-` stands for standard input, so that an instruction can precede piped text."""
    if not words and sys.stdin.isatty():
        raise StartError("Give a prompt, as an argument or on standard input.")
    piped = read_text(None).rstrip("\r\n") if not words or "-" in words else ""
    prompt = " ".join(piped if word == "-" else word for word in words or ["-"])
    if not prompt.strip():
        raise StartError("The prompt is empty.")
    return prompt


def stream(parser: argparse.ArgumentParser, words: list[str]) -> int:
    parser.add_argument("job", nargs="?", help="The job's id. By default, read from standard input.")
    parser.add_argument("--after", type=int, default=0, metavar="ID", help="Skip the events up to this id.")
    add_client_flags(parser)
    args = parser.parse_args(words)

    ids = [args.job] if args.job else piped_words()
    if len(ids) != 1:
        raise StartError("Give one job's id, as an argument or on standard input.")
    with connected(args) as client:
        check_outcome(print_stream(client.stream(ids[0], args.after), as_json=args.json))
    return 0


def cancel(parser: argparse.ArgumentParser, words: list[str]) -> int:
    parser.add_argument("jobs", nargs="*", metavar="job", help="Jobs' ids. By default, read from standard input.")
    add_client_flags(parser)
    args = parser.parse_args(words)

    if not (ids := args.jobs or piped_words()):
        raise StartError("Give a job's id, as an argument or on standard input.")
    exit_status = 0
    with connected(args) as client:
        for job_id in ids:
            try:
                job = client.cancel(job_id)
            except (ApiError, ValueError) as error:
                if isinstance(error, ApiError) and error.status != 404:
                    raise
                note(f"tokenspool cancel: {error}")
                exit_status = EXIT_FAILED
                continue
            if args.json:
                print_json(job.model_dump(mode="json"))
            else:
                print(job.id, job.status)
    return exit_status


def chat(parser: argparse.ArgumentParser, words: list[str]) -> int:
    parser.add_argument("--priority", choices=PRIORITIES, help="Default: normal.")
    add_request_flags(parser, choose_kind=False)
    add_client_flags(parser)
    args = parser.parse_args(words)

    shape = request_shape(args)
    messages, exit_status = shape.system_messages(), 0
    with connected(args) as client:
        for line in _lines():
            if line == "/reset":
                messages = shape.system_messages()
                continue
            asked = [*messages, {"role": "user", "content": line}]
            try:
                answer = _answer(client, asked, shape.parameters, as_json=args.json)
            except (ApiError, JobFailed) as error:
                if isinstance(error, ApiError) and error.status in (401, 403, 404):
                    raise
                note(f"{error} That message is left out of the conversation.")
                exit_status = EXIT_FAILED
            else:
                messages = [*asked, {"role": "assistant", "content": answer}]
    return exit_status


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
    check_outcome(job)
    return job.text


def status(parser: argparse.ArgumentParser, words: list[str]) -> int:
    add_client_flags(parser)
    args = parser.parse_args(words)

    with connected(args) as client:
        models, workers = client.models(), client.workers()
    if args.json:
        print_json({"models": models, "workers": [worker.model_dump(mode="json") for worker in workers]})
        return 0
    model_rows = [[model.get(key) for key in ("id", "kind", "workers", "queued", "running")] for model in models]
    print_table(("Model", "Kind", "Workers", "Queued", "Running"), model_rows)
    print()
    worker_rows = [_worker_row(worker) for worker in sorted(workers, key=lambda worker: worker.name)]
    print_table(("Worker", "Model", "Engine", "State", "Slots", "Cache", "Device"), worker_rows)
    for worker in workers:
        for warning in worker.warnings:
            print_text(f"\nWARNING from {worker.name}: {warning}\n")
    return 0


def _worker_row(worker: WorkerReport) -> list[object]:
    device = worker.details and worker.details.device
    if worker.gpus and device != "cpu":
        device = ", ".join(gpu.name for gpu in worker.gpus)
    slots, cache = f"{worker.running}/{worker.slots}", f"{worker.load.cache_use:.0%}"
    return [worker.name, worker.model, worker.engine, worker.state, slots, cache, device]
