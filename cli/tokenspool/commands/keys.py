"""`tokenspool keys`: keys, and their owners' limits and usage."""

import argparse
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any
from urllib.parse import quote

from pydantic import Field, SecretStr

from tokenspool.client import ApiError, Client
from tokenspool.client.calls import http_options
from tokenspool.local.data_folder import ADMIN_KEY_FILE, data_path
from tokenspool.terminal.client_flags import add_client_flags, connected
from tokenspool.terminal.printing import note, print_json, print_table
from tokenspool.terminal.settings_flags import flag_name, settings_from
from tokenspool_shared.errors import Refusal, StartError
from tokenspool_shared.loopback import is_loopback
from tokenspool_shared.requests import PRIORITIES
from tokenspool_shared.settings.client import ClientSettings

_LIMITS = ("requests_per_minute", "max_queued", "max_priority")
_USAGE = ("jobs", "prompt_tokens", "cached_tokens", "completion_tokens")
_ADMIN_KEY_HINT = "Set TOKENSPOOL_ADMIN_KEY, or name the folder of `tokenspool up` with --data-dir."


class AdminSettings(ClientSettings):
    admin_key: SecretStr | None = Field(None, description="By default, the one that `tokenspool up` keeps.")
    data_dir: Path | None = Field(None, description="The data folder of `tokenspool up` on this machine.")


def _add_flags(parser: argparse.ArgumentParser) -> None:
    add_client_flags(parser, AdminSettings)
    parser.set_defaults(action=_list)
    actions = parser.add_subparsers(title="actions", metavar="ACTION")

    def add(name: str, action: Callable[[Client, argparse.Namespace], None], summary: str) -> argparse.ArgumentParser:
        child = actions.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        add_client_flags(child, AdminSettings)
        # Otherwise the action's defaults would overwrite the flags that stand before it.
        for flag in child._actions:
            flag.default = argparse.SUPPRESS
        child.set_defaults(action=action)
        return child

    create = add("create", _create, "Make a key and print it. From the first one on, every request needs a key.")
    create.add_argument("--owner", help="Whose jobs the key sees. By default, an owner of its own.")
    create.add_argument("--note", help="What the key is for.")
    add("list", _list, "List the keys. This is the default.")
    add("revoke", _revoke, "Revoke a key.").add_argument("id", help="The key's id, as listed.")
    limit = add("limit", _limit, "Change an owner's limits. `default` returns one to the API's setting.")
    limit.add_argument("owner")
    limit.add_argument("--requests-per-minute", type=_number, metavar="N")
    limit.add_argument("--max-queued", type=_number, metavar="N")
    limit.add_argument("--max-priority", choices=[*PRIORITIES, "default"])
    add("usage", _usage, "Show every owner's limits and token usage.")
    add("reopen", _reopen, "Let requests without a key in again, once every key is revoked.")


def keys(parser: argparse.ArgumentParser, words: list[str]) -> int:
    _add_flags(parser)
    args = parser.parse_args(words)
    args.api_key = _admin_key(args)
    with connected(args) as client:
        try:
            args.action(client, args)
        except ApiError as error:
            if error.code == "admin_key_required":
                raise Refusal(error.code, f"The API did not take the admin key. {_ADMIN_KEY_HINT}") from None
            raise
    return 0


def _number(text: str) -> int | str:
    if text != "default" and not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is neither a whole number nor `default`")
    return text if text == "default" else int(text)


def _admin_key(args: argparse.Namespace) -> str:
    settings = settings_from(AdminSettings, args)
    if settings.admin_key:
        return settings.admin_key.get_secret_value()
    with suppress(OSError, ValueError):
        # This machine's key is never sent to another.
        if not args.api_key and is_loopback(http_options(settings.url, "", 1)["base_url"].host):
            return (data_path(settings.data_dir) / ADMIN_KEY_FILE).read_text().strip()
    if settings.api_key:
        return settings.api_key.get_secret_value()
    raise StartError(f"This command needs the admin key. {_ADMIN_KEY_HINT}")


def _print_owners(owners: Sequence[dict[str, Any]]) -> None:
    headings = ("Owner", "Requests/min", "Max queued", "Max priority", "Jobs", "Prompt", "Cached", "Completion")
    rows = [[each["owner"], *map(each["limits"].get, _LIMITS), *map(each["usage"].get, _USAGE)] for each in owners]
    print_table(headings, rows)


def _create(client: Client, args: argparse.Namespace) -> None:
    made = client.request("POST", "/admin/keys", retry_for=0, json={"owner": args.owner, "note": args.note}).json()
    if args.json:
        print_json(made)
    else:
        print(made["key"])
        note(f"Made {made['id']} for the owner {made['owner']}. The key cannot be shown again.")


def _list(client: Client, args: argparse.Namespace) -> None:
    keys = client.request("GET", "/admin/keys").json()["data"]
    if args.json:
        print_json(keys)
    elif keys:
        print_table(
            ("Id", "Owner", "Made", "Note"), [[key["id"], key["owner"], _made(key), key["note"]] for key in keys]
        )
    else:
        note("There are no keys. Make one with `tokenspool keys create`.")


def _made(key: dict[str, Any]) -> str:
    return f"{datetime.fromtimestamp(key['created_at']):%Y-%m-%d %H:%M}" if key["created_at"] else "in the settings"


def _revoke(client: Client, args: argparse.Namespace) -> None:
    if not args.id.startswith("key_"):
        raise StartError("Give the key's id, which begins with key_. `tokenspool keys list` shows the ids.")
    revoked = client.request("DELETE", f"/admin/keys/{quote(args.id, safe='')}", retry_for=0).json()
    if args.json:
        print_json(revoked)
    else:
        note(f"Revoked {revoked['id']} of the owner {revoked['owner']}.")


def _limit(client: Client, args: argparse.Namespace) -> None:
    given = {name: value for name in _LIMITS if (value := getattr(args, name)) is not None}
    if not given:
        raise StartError(f"Give at least one of {', '.join(map(flag_name, _LIMITS))}.")
    limits = {name: None if value == "default" else value for name, value in given.items()}
    owner = client.request("PATCH", f"/admin/owners/{quote(args.owner, safe='')}", json=limits).json()
    if args.json:
        print_json(owner)
    else:
        _print_owners([owner])


def _usage(client: Client, args: argparse.Namespace) -> None:
    owners = client.request("GET", "/admin/owners").json()["data"]
    if args.json:
        print_json(owners)
    else:
        _print_owners(owners)


def _reopen(client: Client, args: argparse.Namespace) -> None:
    reply = client.request("POST", "/admin/reopen").json()
    if args.json:
        print_json(reply)
    else:
        note("Requests need no key now.")
