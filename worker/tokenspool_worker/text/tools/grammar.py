"""Builds the grammar of a tool call in a model's own format, in llguidance's Lark.

It admits what a model would validly write unasked: keys in any order, any white space, and each way to write a value.
It ends in free text, because models end a call with one token that spans a value's end and the markup after it.
"""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from tokenspool_worker.text.output.format import CALL_ID, NAME, CallFormat, KeyedArguments, pieces
from tokenspool_worker.text.tools.lark import STRING_KEYWORDS, Inexpressible, LarkWriter, either, literal, string_body
from tokenspool_worker.text.tools.schemas import ALL_TYPES, Schema, moved, resolve, types_of
from tokenspool_worker.text.tools.values import QUOTES, types_of_value

_JSON_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
# llguidance keeps a rule's parameter in 64 bits.
_MOST_KEYS = 64
_KEYWORDS = {
    "string": set(STRING_KEYWORDS),
    "number": {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"},
    "array": {"items", "minItems", "maxItems"},
    "object": {"properties", "required", "additionalProperties"},
}
_LEFT_TO_LLGUIDANCE = {"allOf", "oneOf", "patternProperties", "minProperties", "maxProperties", "prefixItems"}
_CONSTRAINTS = {"enum", "const", "anyOf", "$ref"}.union(_LEFT_TO_LLGUIDANCE, *_KEYWORDS.values())
_ANYTHING: Schema = {}


# A listed key, or the keys that an unlisted one is none of.
_Key = str | tuple[str, ...]


def arguments_grammar(call: CallFormat, schema: Schema, markers: Mapping[str, int], written: str = "") -> str:
    """The grammar of the text `written`, and then of one tool's arguments."""
    builder = _Builder(markers)
    return builder.finish(f"{builder.exact(written)} {builder.arguments(call, schema)}")


def call_grammar(call: CallFormat, schemas: Mapping[str, Schema], markers: Mapping[str, int], *, first: bool) -> str:
    """The grammar of one whole call of any of these tools. `first` says that it begins the turn's calls."""
    builder = _Builder(markers)
    opener, head = (call.section_open if first else "") + call.open, call.head
    if call.name_key:
        opener, head = f'{opener}{{"{call.name_key}": "', f'", "{call.arguments_key}": '
    calls = []
    for name, schema in schemas.items():
        written = json.dumps(name, ensure_ascii=False)[1:-1] if call.name_key else name
        before, has_id, after = (written + head.replace(NAME, name)).partition(CALL_ID)
        call_id = "/[a-zA-Z0-9]{9}/" if has_id else ""
        calls.append(f"{builder.exact(before)} {call_id} {builder.exact(after)} {builder.arguments(call, schema)}")
    # The model may have written the white space before the call already.
    lead = opener[: len(opener) - len(opener.lstrip())]
    opener = opener.lstrip().replace(CALL_ID, "0")
    return builder.finish(f"{literal(lead) + '?' if lead else ''} {builder.exact(opener)} ({' | '.join(calls)})")


def _alternatives(node: Schema, root: Schema) -> list[Any]:
    """The schemas that a node only stands for. A `oneOf` has been refused unless its schemas exclude each other."""
    match [*_CONSTRAINTS & node.keys()]:
        case ["$ref"] if (target := resolve(node["$ref"], root)) is not None:
            return [target]
        case [key] if key in ("anyOf", "oneOf") or (key == "allOf" and len(node[key]) == 1):
            return list(node[key])
    return []


@dataclass(frozen=True, slots=True)
class _Scope:
    """One tool's schema, and how its model writes values. `keyed` is None for JSON."""

    root: Schema
    keyed: KeyedArguments | None


class _Builder(LarkWriter):
    """Writes the rules for schemas."""

    def __init__(self, markers: Mapping[str, int]) -> None:
        super().__init__(markers)
        self._values: dict[tuple[int, int], str] = {}
        # Schemas nest deeper than Python's stack, so values wait here for their rules.
        self._pending: list[tuple[str, Schema, _Scope]] = []

    def finish(self, start: str) -> str:
        for name, node, scope in self._pending:
            options = (self._simple(branch, scope) for branch in self._branches(node, scope))
            self._lines.append(f"{name}: {' | '.join(options)}")
        return "\n".join([f"start: {start} ANY", *self._lines])

    def arguments(self, call: CallFormat, schema: Schema) -> str:
        if call.arguments:
            scope, close = _Scope(schema, call.arguments), self._loose("".join(pieces(call.close)[:1]))
            try:
                lists = [self._keyed_list(branch, scope) for branch in self._branches(schema, scope)]
                return f"{either(lists)} {close}"
            except Inexpressible:
                pass
        return f"WS? {self._value(schema, _Scope(schema, None))}"

    def _value(self, node: Any, scope: _Scope) -> str:
        node = node if isinstance(node, dict) else _ANYTHING
        key = id(node), id(scope.keyed)
        if key not in self._values:
            self._values[key] = f"value{len(self._values)}"
            self._pending.append((self._values[key], node, scope))
        return self._values[key]

    def _branches(self, node: Any, scope: _Scope) -> Iterator[Schema]:
        """Schemas that together admit what `node` does. Each has one `type`, or is left as it is."""
        pending, seen = [(node, frozenset(ALL_TYPES))], set()
        while pending:
            node, types = pending.pop()
            if node is False or (id(node), types) in seen:
                continue
            seen.add((id(node), types))
            node = node if isinstance(node, dict) else _ANYTHING
            named = node.get("type", sorted(types))
            named = named if isinstance(named, list) else [named]
            types &= {*named, *["integer"] * ("number" in named)}
            constraints = _CONSTRAINTS & node.keys()
            if parts := _alternatives(node, scope.root):
                pending += [(part, types) for part in parts]
            elif constraints in ({"enum"}, {"const"}):
                # Values of one type share a branch, since a rule for each would pass llguidance's limits.
                values: dict[str, list[Any]] = {}
                for value in node["enum"] if "enum" in node else [node["const"]]:
                    if fits := types_of_value(value) & types:
                        values.setdefault(max(fits), []).append(value)
                yield from ({"type": each, "enum": listed} for each, listed in values.items())
            elif constraints <= set().union(*_KEYWORDS.values()):
                distinct = types - {"integer"} if "number" in types else types
                yield from (node | {"type": each} for each in sorted(distinct))
            elif types:
                yield node if types == ALL_TYPES else node | {"type": sorted(types)}

    def _kind(self, branch: Schema) -> str | None:
        """The one type of a branch that this builder can write out, which llguidance's JSON cannot do as freely."""
        constraints = _CONSTRAINTS & branch.keys()
        if constraints == {"enum"}:
            return None if branch["type"] in ("array", "object") else str(branch["type"])
        listed = branch.get("properties", {})
        simple = constraints <= set().union(*_KEYWORDS.values()) and isinstance(branch.get("items", {}), dict)
        tracked = len(listed) <= _MOST_KEYS and all(name in listed for name in branch.get("required", ()))
        return str(branch["type"]) if simple and tracked and False not in listed.values() else None

    def _simple(self, branch: Schema, scope: _Scope) -> str:
        """One branch, as it is written in JSON or inside another value."""
        match self._kind(branch):
            case "object":
                members = self._members(branch, 'WS? ","', lambda key, node: self._pair(key, node, scope))
                return f'"{{" {members} WS? "}}"'
            case "array":
                item = self._named("item", f"WS? {self._value(branch.get('items'), scope)}")
                least, most = int(branch.get("minItems", 0)), branch.get("maxItems")
                more = f"{{{max(least - 1, 0)},{'' if most is None else int(most) - 1}}}"
                items = item if most == 1 else f'{item} (WS? "," {item}){more}'
                return '"[" WS? "]"' if most == 0 else f'"[" ({items}){"" if least else "?"} WS? "]"'
            case "boolean" | "null":
                values = [None] if branch["type"] == "null" else branch.get("enum", [True, False])
                return either(
                    literal(write(v)) for v in values for write in (json.dumps, repr)[: 1 + bool(scope.keyed)]
                )
            case "string":
                return self._quoted(branch, scope.keyed, escapes=True)
        return self._json(branch, scope)

    def _json(self, branch: Schema, scope: _Scope) -> str:
        own = {key: value for key, value in branch.items() if key in _CONSTRAINTS or key == "type"}
        if "$ref" in json.dumps(own):
            own = moved(own, "#/$defs/root") | {"$defs": {"root": moved(scope.root, "#/$defs/root")}}
        return self._named("json", "%json " + json.dumps(own | {"x-guidance": _JSON_LAYOUT}))

    def _members(self, branch: Schema, separator: str, member: Callable[[_Key, Any], str]) -> str:
        """An object's members in any order: the required ones, and each listed one at most once."""
        listed, required = branch.get("properties", {}), set(branch.get("required", ()))
        names = sorted(listed, key=lambda name: name not in required)
        rule = f"members{len(self._lines)}"
        self._lines.append("")
        options = [
            f"{member(name, listed[name])} after_{rule}::set_bit({bit}) %if bit_clear({bit})"
            for bit, name in enumerate(names)
        ]
        more = f"%if bit_count_lt(_, {len(names)})"
        if (others := branch.get("additionalProperties", True)) is not False:
            options.append(f"{member(tuple(names), others)} after_{rule}::_")
            more = ""
        if not options:
            return ""
        whole = f"%if is_ones([0:{len(required)}])" if required else ""
        self._lines.append(f"{rule}::_ : " + "\n | ".join(options))
        self._lines.append(
            f'after_{rule}::_ : "" {whole}\n | {self._named("joint", separator or "WS?")} {rule}::_ {more}'
        )
        return f"{rule}::0x0" if required else self._named("optional", f'"" | {rule}::0x0')

    def _key(self, key: _Key) -> str:
        if isinstance(key, str):
            return literal(key)
        return self._named("T", f"KEY & ~{either(map(literal, key))}") if key else "KEY"

    def _pair(self, key: _Key, node: Any, scope: _Scope) -> str:
        if isinstance(key, str):
            keys = [literal(json.dumps(key, ensure_ascii=False))]
        else:
            others = "".join(f" & ~{literal(json.dumps(name, ensure_ascii=False))}" for name in key)
            keys = [self._named("T", r'/"([^"\\\x00-\x1f]|\\["\\nrt])*"/' + others)]
        if scope.keyed and (isinstance(key, tuple) or re.fullmatch(r"[\w.$@-]+", key)):
            quote = self.exact(scope.keyed.quote if scope.keyed.quote not in ("", *QUOTES) else "'")
            keys.append(f"{quote} {self._key(key)} {quote}")
            keys += [] if scope.keyed.quote in ("", *QUOTES) else [self._key(key)]
        return self._named("pair", f'WS? {either(keys)} WS? ":" WS? {self._value(node, scope)}')

    def _keyed_list(self, branch: Schema, scope: _Scope) -> str:
        assert scope.keyed
        if self._kind(branch) != "object":
            raise Inexpressible
        return self._members(branch, self._loose(scope.keyed.separator), lambda k, n: self._argument(k, n, scope))

    def _argument(self, key: _Key, node: Any, scope: _Scope) -> str:
        keyed = scope.keyed
        assert keyed
        strings, others = [], []
        for branch in self._branches(node, scope):
            if self._kind(branch) == "string":
                strings.append(branch)
            elif not keyed.quote and "string" in types_of(branch, scope.root):
                raise Inexpressible
            else:
                others.append(self._simple(branch, scope))
        if keyed.quote:
            values = others + [self._quoted(branch, keyed, escapes=keyed.escapes) for branch in strings]
            options = [f"{self._loose(keyed.key_close)} WS? {either(values)}"]
        else:
            options = self._tagged(strings, others, keyed)
        lead = self._loose(keyed.key_open) or "WS?"
        return self._named("argument", f"{lead} {self._key(key)} {either(options)}")

    def _tagged(self, strings: list[Schema], others: list[str], keyed: KeyedArguments) -> list[str]:
        """The ways to go on from a key, where a string has no quotes."""
        close = keyed.value_close.strip()
        before = keyed.key_close[len(keyed.key_close.rstrip()) :]
        after = keyed.value_close[: keyed.value_close.index(close)]
        string_key_close = self._loose(keyed.string_key_close or keyed.key_close)
        bodies = list(map(string_body, strings))
        if None in bodies:
            raise Inexpressible
        if "ANY" in bodies:
            # Free text covers the template's padding, and every other value too.
            options = [f"{string_key_close} {self._closed_text('ANY', '', close)}"]
            others = others if keyed.string_key_close else []
        else:
            options = [
                f"{string_key_close} {self.exact(before)} {self._closed_text(str(b), after, close)}" for b in bodies
            ]
        if others:
            padding = self.exact(before) if strings else "WS?"
            options.append(f"{self._loose(keyed.key_close)} {padding} {either(others)} {self._loose(close)}")
        return options
