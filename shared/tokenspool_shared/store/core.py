"""What every part of the store builds on: key names, Lua scripts and their replies."""

import hashlib
from collections.abc import Mapping
from functools import cached_property
from typing import Annotated, Any, Generic, TypeVar, get_args

import orjson
from pydantic import BeforeValidator, TypeAdapter, model_validator

from tokenspool_shared.frozen import Frozen
from tokenspool_shared.store import constants
from tokenspool_shared.store.linker import link

T = TypeVar("T")


def key(kind: str, name: str | None = None) -> str:
    return constants.KEY_PREFIX + (kind if name is None else f"{kind}:{name}")


def _fields(reply: Any) -> Any:
    """Redis sends a hash, or a script's `{map = ...}`, as names and values in turn. A false value is left out."""
    if not isinstance(reply, list):
        return reply
    words = iter([word.decode() if type(word) is bytes else word for word in reply])
    return {name: value for name, value in zip(words, words, strict=True) if value is not None}


Map = Annotated[dict[str, T], BeforeValidator(_fields)]


class Reply(Frozen):
    """A script's reply with named fields."""

    _named = model_validator(mode="before")(_fields)


class Page(Reply, Generic[T]):
    entries: list[T]
    next: str | None = None


class Script(Generic[T]):
    """A Lua function that replies with a `T`."""

    __orig_class__: Any

    def __init__(self, name: str) -> None:
        self.name = name

    @cached_property
    def source(self) -> str:
        return link(self.name)

    @cached_property
    def sha(self) -> str:
        return hashlib.sha1(self.source.encode(), usedforsecurity=False).hexdigest()

    @cached_property
    def _reply_type(self) -> TypeAdapter[T]:
        return TypeAdapter(get_args(self.__orig_class__)[0])

    def parse(self, reply: Any) -> T:
        return self._reply_type.validate_python(reply.decode() if isinstance(reply, bytes) else reply)


def encode_arguments(arguments: Mapping[str, Any]) -> bytes:
    """A script's arguments as JSON. None is left out, because Lua takes JSON's null for a true value."""
    return orjson.dumps({name: value for name, value in arguments.items() if value is not None})
