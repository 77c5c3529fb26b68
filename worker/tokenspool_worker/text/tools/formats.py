"""The ways in which models write tool calls."""

import re
from dataclasses import dataclass
from typing import Literal

from tokenspool_shared.frozen import Frozen
from tokenspool_shared.requests import Grammar

# "json" is a bare call or a list of calls, as a grammar enforces it.
ToolFormat = Literal["hermes", "llama3", "mistral", "json"]


class StrictCalls(Frozen):
    """What a call must follow, once the model has chosen to make one."""

    # One whole call, of any tool on offer.
    call: Grammar
    # For the form that puts the name before the object: the arguments of each strict tool.
    arguments: dict[str, Grammar] = {}
    # False where the engine cannot go on in mid-grammar. A call is then logged whole, or not at all.
    streamed: bool = True


class ToolUse(Frozen):
    """How a job's output is read for calls."""

    format: ToolFormat
    names: list[str]
    parallel: bool = True
    strict: StrictCalls | None = None


@dataclass(frozen=True, slots=True)
class Syntax:
    # Announces calls, anywhere in an answer.
    opener: str = ""
    # The opener is a control token, and so is no text even where no call follows it.
    hides_opener: bool = False
    # What may stand around and between calls, besides white space.
    fillers: tuple[str, ...] = ()
    # An answer may begin with a call that has no opener.
    bare: bool = False
    # Where a call may be `name[ARGS]{...}`, the markers between the name and the arguments.
    name_ends: tuple[str, ...] = ()
    arguments_key: str = "arguments"

    @property
    def markers(self) -> tuple[str, ...]:
        """What the parser must see even where it is a special token."""
        return tuple(filter(None, (self.opener, *self.fillers, *self.name_ends)))


SYNTAXES: dict[ToolFormat, Syntax] = {
    "hermes": Syntax("<tool_call>", fillers=("</tool_call>", "[", "]", ",")),
    "llama3": Syntax(
        "<|python_tag|>", hides_opener=True, fillers=(";", "[", "]", ","), bare=True, arguments_key="parameters"
    ),
    "mistral": Syntax("[TOOL_CALLS]", hides_opener=True, fillers=("[", "]", ","), name_ends=("[CALL_ID]", "[ARGS]")),
    "json": Syntax(fillers=("[", "]", ","), bare=True),
}


def native_format(template: str | None) -> ToolFormat | None:
    """The format that a chat template teaches its model, if it takes tools and the format is one that we read."""
    if not template or not re.search(r"\btools\b", template):
        return None
    if "[TOOL_CALLS]" in template:
        return "mistral"
    if "<tool_call>" in template:
        # Some templates put XML rather than JSON between the same tags.
        return None if "<function=" in template or "<arg_key>" in template else "hermes"
    return "llama3" if "ipython" in template and "<|start_header_id|>" in template else None
