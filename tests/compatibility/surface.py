"""Describes what programs can rely on: routes, commands, settings and Python names.

Run as a script, it prints the description of whichever Tokenspool is imported, as JSON. Given the file of an earlier
description, it looks up that one's Python names, wherever they are defined now.
"""

import argparse
import ast
import dataclasses
import importlib
import inspect
import json
import os
import pkgutil
import re
import sys
import textwrap
import types
import typing
from contextlib import suppress
from pathlib import Path
from unittest import mock

from pydantic import BaseModel

MODULES = (
    "tokenspool",
    "tokenspool_shared.errors",
    "tokenspool_shared.models",
    "tokenspool_shared.requests",
    "tokenspool_shared.settings",
    "tokenspool_shared.store",
    "tokenspool_worker.engines.interface",
    "tokenspool_worker.engines.registry",
    "tokenspool_worker.text.tokenizer",
)
_SPECIAL_METHODS = ("__enter__", "__exit__", "__aenter__", "__aexit__")


def breaks(old, new, path=""):
    """What a program that relied on the description `old` would miss in `new`.

    Any list or table may grow, but `=default` must stay equal, `=order` may grow only at its end, and `=required` may
    only shrink.
    """
    rule = path.rpartition(" > ")[2]
    if rule == "=default" or type(old) is not type(new) or not isinstance(old, dict | list):
        return [] if old == new else [f"{path} was {old!r}, and is {new!r}"]
    if isinstance(old, dict):
        found = []
        for name, value in old.items():
            place = f"{path} > {name}" if path else name
            found += breaks(value, new[name], place) if name in new else [f"{place} is gone"]
        return found
    if rule == "=order":
        return [] if new[: len(old)] == old else [f"{path} was {old}, and is {new}"]
    if rule == "=required":
        return [f"{path} has gained {name}" for name in new if name not in old]
    return [f"{path} has lost {item!r}" for item in old if item not in new]


def describe(earlier=None):
    names = earlier["names"] if earlier else {module: _own_names(module) for module in _modules()}
    return {"routes": _routes(), "commands": _commands(), "settings": _settings(), "names": _Names(names).describe()}


def _routes():
    from fastapi import routing

    from tokenspool_api.app import create_app
    from tokenspool_shared.settings.api import ApiSettings

    # Newer versions of FastAPI keep an included router whole.
    routes = getattr(routing, "iter_route_contexts", iter)(create_app(ApiSettings()).routes)
    # A client never sees the name of a path's parameter.
    return sorted({re.sub(r"{\w+", "{", f"{method} {route.path}") for route in routes for method in route.methods})


def _commands(*words):
    from tokenspool.main import main

    with mock.patch.object(argparse.ArgumentParser, "print_help", autospec=True) as print_help, suppress(SystemExit):
        main([*words, "--help"])
    command, below, arguments, required = {}, {}, [], []
    for action in print_help.call_args.args[0]._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name in action.choices:
                below |= _commands(*words, name)
            continue
        about = {"takes": {None: "one", 0: "none"}.get(action.nargs, action.nargs)}
        if action.choices:
            about["choices"] = list(action.choices)
        if action.default not in (None, argparse.SUPPRESS):
            about |= _default(action.default)
        if not action.option_strings:
            arguments.append(f"argument {len(arguments) + 1}")
        spellings = action.option_strings or arguments[-1:]
        command |= dict.fromkeys(spellings, about)
        if action.required and action.nargs != "*":
            required.append(spellings[-1])
    return {" ".join(["tokenspool", *words]): command | {"=required": required}} | below


def _settings():
    """Each setting's variable, as far as it is really read, and its default in every class that has it."""
    from tokenspool_shared.errors import StartError
    from tokenspool_shared.settings.sources import load_settings, settings_classes

    def reads(cls, name, variable):
        for text in (str(cls.model_fields[name].default), "1", "8", "{}", "*", "host", "user:" + "password" * 3):
            with mock.patch.dict(os.environ, {variable: text}, clear=True), suppress(StartError):
                if name in load_settings(cls, {}).model_fields_set:
                    return True
        return False

    settings = {}
    for cls in settings_classes():
        for name, field in cls.model_fields.items():
            about = settings.setdefault(name, {"defaults": []})
            if "variable" not in about and reads(cls, name, variable := f"TOKENSPOOL_{name.upper()}"):
                about["variable"] = variable
            about["defaults"] += [value for value in _field_default(field).values() if value not in about["defaults"]]
    return dict(sorted(settings.items()))


def _modules():
    package = importlib.import_module("tokenspool_shared.settings")
    return sorted([*MODULES, *(each.name for each in pkgutil.walk_packages(package.__path__, f"{package.__name__}."))])


def _own_names(module_name):
    """What a module exports, or else what it defines."""
    module = importlib.import_module(module_name)
    if hasattr(module, "__all__"):
        return sorted(module.__all__)
    names = []
    for node in ast.parse(Path(module.__file__).read_text("utf-8")).body:
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            names.append(node.name)
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            names += [target.id for target in getattr(node, "targets", None) or [node.target]]
    public = [name for name in names if not name.startswith("_") and name != "logger"]
    return sorted(name for name in public if not isinstance(getattr(module, name), typing.TypeVar))


class _Names:
    def __init__(self, names):
        self.values = {}
        for module_name, listed in names.items():
            with suppress(ModuleNotFoundError):
                module = importlib.import_module(module_name)
                self.values[module_name] = {name: getattr(module, name) for name in listed if hasattr(module, name)}
        self.named = {id(value): name for values in self.values.values() for name, value in values.items()}

    def describe(self):
        return {
            module: {name: self.value(value) if name != "__version__" else {} for name, value in values.items()}
            for module, values in self.values.items()
        }

    def value(self, value):
        if typing.get_origin(value):
            return self.annotation(value)
        if inspect.isclass(value):
            return self.class_(value)
        if callable(value):
            return self.function(value)
        if isinstance(value, frozenset | set | tuple):
            return {"holds": sorted(value)}
        if isinstance(value, dict):
            return {"holds": value}
        return {"is": str(value)} if isinstance(value, str | Path) else {}

    def annotation(self, annotation):
        """The choices that a type admits, and the classes in it. One with no public name is described in place."""
        if typing.get_origin(annotation) is typing.Literal:
            return {"choices": list(typing.get_args(annotation))}
        if inspect.isclass(annotation) and not typing.get_origin(annotation) and _is_ours(annotation):
            name = self.named.get(id(annotation))
            return {"classes": [name]} if name else {"has": self.members(annotation)}
        about = {}
        for part in typing.get_args(annotation):
            for key, value in self.annotation(part).items():
                about[key] = about.get(key, {}) | value if key == "has" else about.get(key, []) + value
        return about

    def class_(self, cls):
        about = {"members": self.members(cls)}
        if issubclass(cls, BaseModel):
            about["=required"] = [name for name, field in cls.model_fields.items() if field.is_required()]
        elif typing.is_typeddict(cls):
            about["=required"] = sorted(cls.__required_keys__)
        elif typing.Protocol not in cls.__bases__ and inspect.isfunction(cls.__init__):
            about["call"] = self.function(cls.__init__, bound=True)
        client_names = self.values.get("tokenspool", {}).values()
        if issubclass(cls, BaseException) and cls in client_names:
            bases = [base for base in cls.__mro__[1:] if base in client_names or base is Exception]
            about["caught as"] = [base.__name__ for base in bases]
        return about

    def members(self, cls):
        if typing.is_typeddict(cls):
            return {name: self.annotation(hint) for name, hint in typing.get_type_hints(cls).items()}
        members = {}
        foreign = {name for base in cls.__mro__ if not _is_ours(base) for name in vars(base)}
        for base in filter(_is_ours, reversed(cls.__mro__)):
            members |= {name: {} for name in _assigned_in_init(base)}
            for name, member in vars(base).items():
                if name in foreign or (name.startswith("_") and name not in _SPECIAL_METHODS):
                    continue
                is_method = isinstance(member, types.FunctionType | classmethod | staticmethod)
                members[name] = self.function(getattr(cls, name), bound=inspect.isfunction(member)) if is_method else {}
        if issubclass(cls, BaseModel):
            for name, field in cls.model_fields.items():
                members[name] = self.annotation(field.annotation) | _field_default(field)
        elif dataclasses.is_dataclass(cls):
            members |= {field.name: {} for field in dataclasses.fields(cls)}
        return dict(sorted(members.items()))

    def function(self, function, *, bound=False):
        signature = inspect.signature(function)
        about = {"=order": [], "=required": [], "parameters": {}}
        for each in list(signature.parameters.values())[bound:]:
            if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
                about["parameters"]["*" if each.kind is each.VAR_POSITIONAL else "**"] = {}
                continue
            if each.kind is not each.KEYWORD_ONLY:
                about["=order"].append(each.name)
            if each.default is each.empty:
                about["=required"].append(each.name)
            about["parameters"][each.name] = _default(each.default)
        about["async"] = inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function)
        with suppress(NameError):
            if returns := self.annotation(typing.get_type_hints(function).get("return")):
                about["returns"] = returns
        return about


def _is_ours(cls):
    return cls.__module__.startswith("tokenspool")


def _assigned_in_init(cls):
    if "__init__" not in vars(cls) or dataclasses.is_dataclass(cls) or typing.Protocol in cls.__bases__:
        return []
    nodes = ast.walk(ast.parse(textwrap.dedent(inspect.getsource(cls.__init__))))
    stores = [node for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)]
    return [node.attr for node in stores if ast.unparse(node.value) == "self" and not node.attr.startswith("_")]


def _field_default(field):
    """A default that a function makes may depend on the machine, unless that function is `list` or `dict`."""
    if field.default_factory in (list, dict):
        return _default(field.default_factory())
    return {} if field.is_required() or field.default_factory else _default(field.default)


def _default(value):
    with suppress(TypeError):
        return {"=default": json.loads(json.dumps(sorted(value) if isinstance(value, frozenset) else value))}
    return {}


def as_json(value, indent="", room=150):
    """JSON with each small value on one line, so that it is short and can be read in a diff."""
    line = json.dumps(value, ensure_ascii=False)
    if len(line) <= room or not isinstance(value, dict | list):
        return line
    inner = indent + " "
    if isinstance(value, list):
        return "[\n" + ",\n".join(inner + as_json(each, inner, room) for each in value) + f"\n{indent}]"
    entries = (f"{inner}{json.dumps(name)}: {as_json(each, inner, room)}" for name, each in value.items())
    return "{\n" + ",\n".join(entries) + f"\n{indent}}}"


if __name__ == "__main__":
    print(as_json(describe(json.loads(Path(sys.argv[1]).read_text("utf-8")) if sys.argv[1:] else None)))
