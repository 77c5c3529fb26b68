"""`tokenspool quantize`: save a quantised copy of a model."""

import argparse
from pathlib import Path
from typing import Any

from tokenspool.terminal.settings_flags import add_config_flag, flag_name, settings_from
from tokenspool_shared.errors import StartError
from tokenspool_shared.installation import require_extra
from tokenspool_shared.settings.model import ModelSettings
from tokenspool_worker.checkpoints.profiles import apply_profile

_SWITCH = {"action": argparse.BooleanOptionalAction}
_SETTINGS: dict[str, dict[str, Any]] = {
    "model": {},
    "quantize": {"metavar": "METHOD:LEVEL"},
    "revision": {},
    "models_dir": {"metavar": "DIR"},
    "offline": _SWITCH,
    "trust_remote_code": _SWITCH,
    "device": {},
    "dtype": {},
    "engine_option": {"action": "append", "metavar": "KEY=VALUE"},
}


def quantize(parser: argparse.ArgumentParser, words: list[str]) -> int:
    for name, options in _SETTINGS.items():
        parser.add_argument(flag_name(name), help=ModelSettings.model_fields[name].description, **options)
    parser.add_argument("--output", type=Path, required=True, metavar="DIR", help="A new folder for the copy.")
    parser.add_argument("--push-to-hub", metavar="ORG/NAME", help="Upload the copy too. HF_TOKEN must allow writing.")
    parser.add_argument("--public", action="store_true", help="Make a new repository public. By default it is private.")
    add_config_flag(parser)
    args = parser.parse_args(words)

    settings = apply_profile(settings_from(ModelSettings, args))
    if args.public and args.push_to_hub is None:
        raise StartError("--public applies only with --push-to-hub.")
    require_extra("worker")
    from tokenspool_worker.checkpoints.hub import check_push, push_folder
    from tokenspool_worker.engines.registry import save_quantized

    if args.push_to_hub is not None:
        check_push(args.push_to_hub, settings)
    save_quantized(settings, args.output)
    print(f"Saved {settings.model} as {settings.quantize} in {args.output}", flush=True)
    if args.push_to_hub is not None:
        print(f"Pushed to {push_folder(args.output.expanduser(), args.push_to_hub, public=args.public)}")
    return 0
