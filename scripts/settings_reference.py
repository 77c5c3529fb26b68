"""Rewrites the reference in docs/settings.md from the settings classes. A test fails while the two differ."""

from pathlib import Path
from typing import Literal, get_args, get_origin

from pydantic.fields import FieldInfo

from tokenspool.terminal.settings_flags import own_fields, shown_default
from tokenspool_shared.settings.api import ApiSettings
from tokenspool_shared.settings.base import Settings
from tokenspool_shared.settings.client import ClientSettings
from tokenspool_shared.settings.flower import FlowerSettings
from tokenspool_shared.settings.local import LocalSettings
from tokenspool_shared.settings.sources import settings_classes
from tokenspool_shared.settings.worker import WorkerSettings

PAGE = Path(__file__).resolve().parent.parent / "docs" / "settings.md"
MARK = "<!-- Everything below is written by scripts/settings_reference.py. -->\n"

_READERS: dict[str, type[Settings]] = {
    "`up`": LocalSettings,
    "`worker`": WorkerSettings,
    "`api`": ApiSettings,
    "`flower`": FlowerSettings,
    "the client commands": ClientSettings,
}
_BOUNDS = {"ge": "≥", "gt": ">", "le": "≤", "lt": "<"}


def page() -> str:
    introduction = PAGE.read_text("utf-8").partition(MARK)[0]
    groups = [group for cls in (*_READERS.values(), *settings_classes()) for group in cls.__mro__]
    sections = [_section(group) for group in dict.fromkeys(groups) if issubclass(group, Settings) and own_fields(group)]
    return introduction + MARK + "".join(sections)


def _section(group: type[Settings]) -> str:
    readers = ", ".join(command for command, cls in _READERS.items() if issubclass(cls, group))
    rows = [_row(name, group.model_fields[name]) for name in own_fields(group)]
    title = group.__name__.removesuffix("Settings").replace("Api", "API").replace("FlowerWeb", "Flower's page")
    return (
        f"\n## {title}\n\n"
        + (f"Read by {readers}.\n\n" if readers else "")
        + "| Setting | Default | Values | Meaning |\n|---|---|---|---|\n"
        + "".join(rows)
    )


def _row(name: str, field: FieldInfo) -> str:
    default = f"`{shown}`" if (shown := shown_default(field)) else ""
    cells = (f"`{name}`", default, _values(field), field.description or "")
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |\n"


def _values(field: FieldInfo) -> str:
    origin = get_origin(field.annotation)
    if origin is Literal:
        return ", ".join(f"`{choice}`" for choice in get_args(field.annotation))
    if origin in (list, dict):
        return "list" if origin is list else "table"
    kinds = {field.annotation, *get_args(field.annotation)}
    names = {bool: "`true`, `false`", int: "integer", float: "number", Path: "path"}
    bounds = [
        f"{sign} {getattr(rule, key)}" for rule in field.metadata for key, sign in _BOUNDS.items() if hasattr(rule, key)
    ]
    return " ".join([next((name for kind, name in names.items() if kind in kinds), "text"), ", ".join(bounds)]).strip()


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
