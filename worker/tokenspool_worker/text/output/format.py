"""A model's output format: the markup around its thought, its answer and its tool calls."""

import re
from functools import lru_cache

from tokenspool_shared.frozen import Frozen

# What a call's markup has in place of the tool's name, where it says that twice, and of the call's id.
NAME, CALL_ID = "⟨name⟩", "⟨id⟩"
TAG = re.compile(r"<[^<>\n⟨]{1,48}>|\[/?[A-Z_]{2,}\]")
_PIECE = re.compile(rf"{NAME}|{CALL_ID}|{TAG.pattern}|[<\[][^\s<\[⟨]*|[^\s<\[⟨]+")


@lru_cache(maxsize=1024)
def pieces(markup: str) -> tuple[str, ...]:
    """The tags and words of some markup. Models vary the white space between them, and leave some of them out."""
    return tuple(_PIECE.findall(markup))


def is_tag(piece: str) -> bool:
    """Whether prose would hardly hold this piece. It may be the start of a tag, as `<function=` is."""
    return len(piece) > 2 and (piece.startswith("<") or bool(TAG.fullmatch(piece)))


class KeyedArguments(Frozen):
    """Arguments that are written one by one: `key_open KEY key_close VALUE value_close`, joined by `separator`."""

    key_open: str = ""
    key_close: str
    # Set where the markup tells a string from other values.
    string_key_close: str = ""
    value_close: str = ""
    separator: str = ""
    # What stands on both sides of a string. Without it, only the tool's schema says whether `5` is one.
    quote: str = ""
    # Whether a backslash in a quoted string begins an escape.
    escapes: bool = False


class CallFormat(Frozen):
    """A turn's calls: `section_open`, each `open NAME head ARGUMENTS close` joined by `between`, `section_close`.

    With `name_key`, one JSON object (the envelope) stands between `open` and `close`, and holds name and arguments.
    """

    section_open: str = ""
    open: str = ""
    head: str = ""
    close: str = ""
    between: str = ""
    section_close: str = ""
    name_key: str = ""
    arguments_key: str = ""
    # None where the arguments are a JSON object.
    arguments: KeyedArguments | None = None


class OutputFormat(Frozen):
    """One model's markup. The defaults serve a model whose template shows none."""

    thought_open: str = "<think>"
    thought_close: str = "</think>"
    # Set where a turn is a series of messages, each under a header: the answer's header, and what joins two messages.
    answer_open: str = ""
    separator: str = ""
    # The template puts line breaks around an answer, which are no part of it.
    padded: bool = False
    calls: CallFormat | None = None
    # The pieces of this markup that are single tokens, with their ids.
    markers: dict[str, int] = {}

    @property
    def markup(self) -> list[str]:
        """Every stretch of text that this format is made of."""
        parts = (self, self.calls or DESCRIBED_CALLS, self.calls and self.calls.arguments)
        return [value for part in parts if part for value in vars(part).values() if isinstance(value, str)]

    @property
    def tags(self) -> list[str]:
        """What a reader must see, even where it is a special token."""
        return [*self.markers, *TAG.findall("\n".join(self.markup))]


# The format that a prompt describes to a model whose template has none, and which many others use unasked.
DESCRIBED_CALLS = CallFormat(
    open="<tool_call>\n", close="\n</tool_call>", between="\n", name_key="name", arguments_key="arguments"
)
PYTHON_CALLS = CallFormat(
    section_open="[",
    head="(",
    close=")",
    between=", ",
    section_close="]",
    arguments=KeyedArguments(key_close="=", separator=", ", quote='"', escapes=True),
)
