"""Generates command-line flags from the fields of settings classes."""

import argparse
import inspect
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, TypeVar, get_args, get_origin

from pydantic.fields import FieldInfo

from tokenspool_shared.settings.base import Settings
from tokenspool_shared.settings.sources import load_settings

S = TypeVar("S", bound=Settings)

_FILE_ONLY = frozenset({"profiles"})
_MAX_FLAGS_IN_USAGE = 8


def add_settings_flags(
    parser: argparse.ArgumentParser, *classes: type[Settings], aliases: Mapping[str, str] | None = None
) -> None:
    """Add `--config` and a flag for each field. Where classes share a name, the first one describes it."""
    if sum(len(cls.model_fields) for cls in classes) > _MAX_FLAGS_IN_USAGE:
        parser.usage = parser.usage or "%(prog)s [flags]"
    parser.epilog = "A setting --some-name is also the variable TOKENSPOOL_SOME_NAME, and some_name in the TOML file."
    add_config_flag(parser)
    added = set(_FILE_ONLY)
    for cls in classes:
        for group_class in (base for base in cls.__mro__ if issubclass(base, Settings)):
            names = [name for name in own_fields(group_class) if name not in added]
            if not names:
                continue
            group = parser.add_argument_group(re.sub(r"(?<=.)(?=[A-Z])", " ", group_class.__name__).lower())
            for name in names:
                flags = [flag_name(name), *([aliases[name]] if aliases and name in aliases else [])]
                group.add_argument(*flags, dest=name, default=None, **_options(name, cls.model_fields[name]))
            added.update(names)


def add_config_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", type=Path, metavar="FILE", help="A TOML file. By default, tokenspool.toml.")


def settings_from(cls: type[S], args: argparse.Namespace, **overrides: Any) -> S:
    flags = {name: value for name, value in vars(args).items() if name in cls.model_fields}
    return load_settings(cls, flags | overrides, args.config)


def own_fields(cls: type[Settings]) -> list[str]:
    """The fields that a class declares itself."""
    return [name for name in inspect.get_annotations(cls) if name in cls.model_fields]


def flag_name(name: str) -> str:
    return "--" + name.replace("_", "-")


def shown_default(field: FieldInfo) -> str:
    """The default as a user would type it, or nothing where it is empty or computed."""
    default = None if field.is_required() or field.default_factory else field.default
    if isinstance(default, bool):
        return str(default).lower()
    if isinstance(default, list | dict):
        return ",".join(map(str, default))
    return "" if default is None else str(default)


class _ExtendCommaList(argparse.Action):
    def __call__(self, parser: Any, namespace: argparse.Namespace, value: Any, option_string: Any = None) -> None:
        setattr(namespace, self.dest, ",".join(filter(None, [getattr(namespace, self.dest), value])))


def _options(name: str, field: FieldInfo) -> dict[str, Any]:
    default = shown_default(field)
    text = (field.description or "") + (f" Default: {default}." if default not in ("", "false") else "")
    options: dict[str, Any] = {"help": text.replace("%", "%%")}
    kinds = {field.annotation, *get_args(field.annotation)}
    origin = get_origin(field.annotation)
    if origin is dict:
        return options | {"action": "append", "metavar": "KEY=VALUE"}
    if origin is list:
        return options | {"action": _ExtendCommaList, "metavar": "A,B"}
    if origin is Literal:
        return options | {"metavar": "|".join(map(str, get_args(field.annotation)))}
    if bool in kinds:
        switch = {"action": "store_const", "const": True}
        return options | (switch if name.startswith("no_") else {"action": argparse.BooleanOptionalAction})
    return options | {"metavar": "N" if kinds & {int, float} else name.rpartition("_")[2].upper()}
