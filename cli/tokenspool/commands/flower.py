"""`tokenspool flower`: Celery's dashboard."""

import argparse

from tokenspool.extras import require_extra
from tokenspool.flags import add_settings_flags, settings_from
from tokenspool_shared.settings.flower import FlowerSettings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_settings_flags(parser, FlowerSettings, aliases={"flower_host": "--host", "flower_port": "--port"})


def run(args: argparse.Namespace) -> int:
    settings = settings_from(FlowerSettings, args)
    require_extra("flower")
    from tokenspool.flower_server import serve_flower

    return serve_flower(settings)
