"""`tokenspool submit`: queue one prompt."""

import argparse
import sys

from tokenspool.connect import add_client_flags, connected
from tokenspool.request_flags import add_request_flags, number, request_shape
from tokenspool.terminal import check_ending, note, print_answer, print_json, print_stream
from tokenspool.text_input import read_text
from tokenspool_shared.errors import StartError
from tokenspool_shared.requests import PRIORITIES


def add_arguments(parser: argparse.ArgumentParser) -> None:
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


def run(args: argparse.Namespace) -> int:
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
            check_ending(job)
    return 0


def _prompt(words: list[str]) -> str:
    """`-` among the words stands for standard input, so that an instruction can go before a piped text."""
    if not words and sys.stdin.isatty():
        raise StartError("Give a prompt, as an argument or on standard input.")
    piped = read_text(None).rstrip("\r\n") if not words or "-" in words else ""
    prompt = " ".join(piped if word == "-" else word for word in words or ["-"])
    if not prompt.strip():
        raise StartError("The prompt is empty.")
    return prompt
