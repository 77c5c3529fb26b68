"""What every client command does first."""

import argparse
from collections.abc import Iterator
from contextlib import contextmanager

from tokenspool.client import ApiError, Client, JobFailed, Unreachable
from tokenspool.flags import add_settings_flags, settings_from
from tokenspool_shared.errors import Refusal, StartError
from tokenspool_shared.settings.client import ClientSettings


def add_client_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="Print JSON.")
    add_settings_flags(parser, ClientSettings)


@contextmanager
def connected(args: argparse.Namespace) -> Iterator[Client]:
    """A client whose errors end the command with a message. Only an API that has answered once is waited for."""
    settings = settings_from(ClientSettings, args)
    try:
        with Client(settings.url, settings.api_key.get_secret_value() if settings.api_key else None) as client:
            client.request("GET", "/health", retry_for=1)
            yield client
    except Unreachable as error:
        raise Refusal("unreachable", f"{error} Start it with `tokenspool up`, or name it with --url.") from None
    except ApiError as error:
        hint = " Set TOKENSPOOL_API_KEY, or give --api-key." if error.status == 401 else ""
        raise Refusal(error.code or "refused", f"{error}{hint}") from None
    except JobFailed as error:
        raise Refusal(error.job.status, str(error)) from None
    except ValueError as error:
        raise StartError(str(error)) from None
