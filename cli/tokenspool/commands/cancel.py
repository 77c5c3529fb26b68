"""`tokenspool cancel`: stop jobs."""

import argparse

from tokenspool.client import ApiError
from tokenspool.connect import add_client_flags, connected
from tokenspool.main import EXIT_FAILED
from tokenspool.terminal import note, print_json
from tokenspool.text_input import piped_words
from tokenspool_shared.errors import StartError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("jobs", nargs="*", metavar="job", help="Jobs' ids. By default, read from standard input.")
    add_client_flags(parser)


def run(args: argparse.Namespace) -> int:
    if not (ids := args.jobs or piped_words()):
        raise StartError("Give a job's id, as an argument or on standard input.")
    status = 0
    with connected(args) as client:
        for job_id in ids:
            try:
                job = client.cancel(job_id)
            except (ApiError, ValueError) as error:
                if isinstance(error, ApiError) and error.status != 404:
                    raise
                note(f"tokenspool cancel: {error}")
                status = EXIT_FAILED
                continue
            if args.json:
                print_json(job.model_dump(mode="json"))
            else:
                print(job.id, job.status)
    return status
