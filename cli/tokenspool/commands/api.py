"""`tokenspool api`: one API process."""

import argparse

from tokenspool.flags import add_settings_flags, settings_from
from tokenspool_shared.settings.api import ApiSettings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_settings_flags(parser, ApiSettings)


def run(args: argparse.Namespace) -> int:
    settings = settings_from(ApiSettings, args)
    from tokenspool_api.server import serve

    return serve(settings)
