"""`tokenspool stream`: follow a job."""

import argparse

from tokenspool.connect import add_client_flags, connected
from tokenspool.terminal import check_ending, print_stream
from tokenspool.text_input import piped_words
from tokenspool_shared.errors import StartError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("job", nargs="?", help="The job's id. By default, read from standard input.")
    parser.add_argument("--after", type=int, default=0, metavar="ID", help="Skip the events up to this id.")
    add_client_flags(parser)


def run(args: argparse.Namespace) -> int:
    ids = [args.job] if args.job else piped_words()
    if len(ids) != 1:
        raise StartError("Give one job's id, as an argument or on standard input.")
    with connected(args) as client:
        check_ending(print_stream(client.stream(ids[0], args.after), as_json=args.json))
    return 0
