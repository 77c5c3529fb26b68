"""OpenAI's tool types. A model knows only functions, so each tool is offered as one, and its calls are read back."""

import json
import re
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal

import orjson
from pydantic import AliasChoices, Field

from tokenspool_api.dialects.formats import Schema
from tokenspool_api.http.bodies import Body, Items, later_field, unsupported
from tokenspool_api.http.errors import missing
from tokenspool_shared.errors import Refusal
from tokenspool_shared.requests import Tool

Name = Annotated[str, Field(min_length=1, max_length=256)]

# Any other type is hosted: a tool that the server would have to run or describe, such as `web_search`.
_SERVED_TYPES = ("function", "custom", "namespace")


def flat_name(name: str, namespace: str | None) -> str:
    """The name under which the model knows a tool."""
    return f"{namespace.rstrip('_')}__{name}" if namespace else name


class _Callable(Body):
    path = "tools[]."
    refused = {"allowed_callers": (["direct"], ["direct", "programmatic"], ["programmatic", "direct"])}

    name: Name
    description: str | None = None


class Function(_Callable):
    parameters: Schema | None = Field(None, validation_alias=AliasChoices("parameters", "arguments"))
    strict: bool = Field(False, description="Enforce `parameters` under `auto` too. A forced call always follows them.")

    # What the client asked of this tool that is only shown to the model.
    unenforced: ClassVar[frozenset[str]] = frozenset()


class _LarkFunction(Function):
    unenforced = frozenset({"lark"})


class InputFormat(Body):
    """Chat nests the grammar, and Responses lays its fields out here."""

    type: Literal["text", "grammar"] = "text"
    syntax: Literal["lark", "regex"] | None = Field(None, description="A regex is enforced. Lark is only shown.")
    definition: str | None = None

    @classmethod
    def normalize(cls, fields: dict[str, Any]) -> dict[str, Any]:
        nested = fields.get("grammar")
        return fields | nested if isinstance(nested, dict) else fields


class CustomTool(_Callable):
    """A tool whose input is any text. The model sees a function with the one argument `input`."""

    format: InputFormat = InputFormat()

    def as_function(self) -> Function:
        text, grammar = {"type": "string", "description": "The tool's whole input."}, self.format
        if grammar.type == "grammar":
            if not (grammar.syntax and grammar.definition):
                raise missing(f"tools[].format.{'definition' if grammar.syntax else 'syntax'}")
            if grammar.syntax == "regex":
                text["pattern"] = f"^(?:{grammar.definition})$"
            else:
                text["description"] += f" It must follow this Lark grammar:\n{grammar.definition}"
        parameters = {"type": "object", "properties": {"input": text}, "required": ["input"]}
        kind = _LarkFunction if grammar.type == "grammar" and grammar.syntax == "lark" else Function
        return kind(name=self.name, description=self.description, parameters=parameters, strict="pattern" in text)


class ToolSpec(Body):
    """A tool of any type. Chat nests its fields under the type's name, and Responses lays them out here."""

    type: str = "function"
    function: Function | None = None
    custom: CustomTool | None = later_field(None)

    @classmethod
    def normalize(cls, fields: dict[str, Any]) -> dict[str, Any]:
        if "strict" in fields and isinstance(fields.get("function"), dict):
            return fields | {"function": {"strict": fields["strict"]} | fields["function"]}
        kind = fields.get("type", "function")
        return {kind: fields} | fields if "name" in fields and kind in _SERVED_TYPES else fields

    @property
    def is_hosted(self) -> bool:
        """A tool that holds a function is not hosted: its type is misspelt."""
        return self.type not in _SERVED_TYPES and self.function is None

    def checked(self, param: str) -> Function | CustomTool:
        if self.type not in ("function", "custom"):
            raise unsupported(param, f"Its type is {self.type[:80]!r}, where only `function` and `custom` are served.")
        tool = self.function if self.type == "function" else self.custom
        if tool is None:
            raise missing(f"{param}.{self.type}")
        return tool

    def functions(self, param: str) -> list[Function]:
        if self.is_hosted:
            return []
        tool = self.checked(param)
        return [tool if isinstance(tool, Function) else tool.as_function()]


class ToolChoice(ToolSpec):
    """One named tool, or with the type `allowed_tools` some of them."""

    mode: Literal["auto", "required"] = "auto"
    tools: Items[ToolSpec] | None = None

    @classmethod
    def normalize(cls, fields: dict[str, Any]) -> dict[str, Any]:
        nested = fields.get("allowed_tools")
        return super().normalize(fields | nested if isinstance(nested, dict) else fields)

    def names(self) -> list[str]:
        if self.type != "allowed_tools":
            return [self.checked("tool_choice").name]
        return [tool.checked("tool_choice").name for tool in self.tools or () if not tool.is_hosted]


def functions_of(specs: Sequence[ToolSpec], choice: str | ToolChoice) -> list[Function]:
    """The tools as functions. Hosted ones are left out, unless the choice leaves the model no other to call."""
    functions = [function for index, spec in enumerate(specs) for function in spec.functions(f"tools[{index}]")]
    mode, allowed = (choice, specs) if isinstance(choice, str) else (choice.mode, choice.tools or [])
    if mode == "required" and allowed and all(spec.is_hosted for spec in allowed):
        raise unsupported("tool_choice", f"It demands {allowed[0].type[:80]!r}, and no hosted tool is served.")
    return functions


def tool_fields(functions: Sequence[Function], choice: str | ToolChoice) -> dict[str, Any]:
    """The fields of a `GenerateRequest` that say which tools the model is shown, and which it must call."""
    tools: dict[str, Tool] = {}
    for each in functions:
        if each.name in tools:
            raise Refusal("invalid_value", f"`tools` has two tools named {each.name!r}. Rename one.", param="tools")
        tools[each.name] = Tool(
            name=each.name, description=each.description, parameters=each.parameters, strict=each.strict
        )
    if isinstance(choice, str):
        mode, names = choice, list(tools)
    elif choice.type == "allowed_tools":
        mode, names = choice.mode, list(dict.fromkeys(choice.names()))
    else:
        return {"tools": list(tools.values()), "tool_choice": "required", "forced_tool": choice.names()[0]}
    for name in set(names) - tools.keys():
        message = f"`tool_choice` allows the tool {name!r}, which `tools` does not have. Add it there."
        raise Refusal("invalid_value", message, param="tool_choice")
    return {"tools": [tools[name] for name in names], "tool_choice": mode}


def custom_arguments(text: str) -> str:
    """A custom tool's input, as the arguments that the model wrote for it."""
    return json.dumps({"input": text}, ensure_ascii=False)


_HEX = "[0-9a-fA-F]"
_HIGH_SURROGATE = rf"u[dD][89abAB]{_HEX}{{2}}"
_OPENING = re.compile(r'\s*\{\s*"input"\s*:\s*"')
_LONGEST_OPENING = 64
_PIECE = re.compile(rf'[^"\\]+|\\{_HIGH_SURROGATE}\\u[dD][c-fC-F]{_HEX}{{2}}|\\u{_HEX}{{4}}|\\.', re.DOTALL)
_CUT_ESCAPE = re.compile(rf"(\\{_HIGH_SURROGATE})?(\\(u{_HEX}{{0,3}})?)?")


class CustomInput:
    """Reads a custom tool's input out of a call's arguments, piece by piece. Where they are cut changes nothing."""

    def __init__(self) -> None:
        self._unread = ""
        self._state: Literal["before", "inside", "after"] = "before"

    @classmethod
    def of(cls, arguments: str) -> str:
        reader = cls()
        return reader.feed(arguments) + reader.finish()

    def feed(self, arguments: str) -> str:
        self._unread += arguments
        if self._state == "before" and (opening := _OPENING.match(self._unread, endpos=_LONGEST_OPENING)):
            self._state, self._unread = "inside", self._unread[opening.end() :]
        if self._state != "inside":
            return ""
        pieces, start = [], 0
        while not _CUT_ESCAPE.fullmatch(self._unread, start) and (piece := _PIECE.match(self._unread, start)):
            pieces.append(_unescaped(piece[0]))
            start = piece.end()
        self._unread = self._unread[start:]
        if self._unread.startswith('"'):
            self._state = "after"
        return "".join(pieces)

    def finish(self) -> str:
        """Arguments of another form give their `input`, or their only value, or else themselves as written."""
        if self._state != "before":
            return ""
        try:
            value = orjson.loads(self._unread)
        except orjson.JSONDecodeError:
            return self._unread
        if isinstance(value, dict):
            value = next(iter(value.values()), "") if len(value) <= 1 else value.get("input")
        return value if isinstance(value, str) else self._unread


def _unescaped(piece: str) -> str:
    """A lone surrogate becomes U+FFFD, and an escape that JSON does not know stays as written."""
    if not piece.startswith("\\"):
        return piece
    try:
        return str(orjson.loads(f'"{piece}"'))
    except orjson.JSONDecodeError:
        return piece if len(piece) == 2 else "\ufffd"
