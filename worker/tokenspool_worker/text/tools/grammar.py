"""Builds the grammar of a tool call in a model's own format, in llguidance's Lark.

It admits what a model would validly write unasked: keys in any order, any white space, and each way to write a value.
It ends in free text, because models end a call with one token that spans a value's end and the markup after it.
"""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from llguidance import regex_to_lark

from tokenspool_worker.text.output.format import CALL_ID, NAME, CallFormat, KeyedArguments, pieces
from tokenspool_worker.text.tools.schemas import ALL_TYPES, Schema, moved, resolve, types_of
from tokenspool_worker.text.tools.values import QUOTES, types_of_value

# White space is bounded, since a small model would pad for ever.
_PREAMBLE = r"""ANY: /(?s:.*)/
WS: /[ \t]{1,2}| ?\n\n?[ \t]{0,24}/
KEY: /[A-Za-z_][A-Za-z0-9_]*/"""
_JSON_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
# llguidance keeps a rule's parameter in 64 bits.
_MOST_KEYS = 64
_KEYWORDS = {
    "string": {"minLength", "maxLength", "pattern", "format"},
    "number": {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"},
    "array": {"items", "minItems", "maxItems"},
    "object": {"properties", "required", "additionalProperties"},
}
_LEFT_TO_LLGUIDANCE = {"allOf", "oneOf", "patternProperties", "minProperties", "maxProperties", "prefixItems"}
_CONSTRAINTS = {"enum", "const", "anyOf", "$ref"}.union(_LEFT_TO_LLGUIDANCE, *_KEYWORDS.values())
_ANYTHING: Schema = {}
# A surrogate is admitted only as half of a pair.
_CODE_POINT = r"\\u(?i:[0-9a-cef][0-9a-f]{3}|d[0-7][0-9a-f]{2}|d[89ab][0-9a-f]{2}\\(?-i:u)d[c-f][0-9a-f]{2})"
_DATE = r"\d{4}-((0[1-9]|1[0-2])-(0[1-9]|1\d|2\d)|(0[13-9]|1[0-2])-30|(0[13578]|1[02])-31)"
_TIME = r"([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d+)?([zZ]|[+-]([01]\d|2[0-3]):[0-5]\d)"
_HOST = r"[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?(\.[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?)*"
_OCTET = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}[tT]{_TIME}",
    "uuid": "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
    "hostname": _HOST,
    "email": rf"[\w%+-]+(\.[\w%+-]+)*@{_HOST}",
    "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
    "uri": r"[a-zA-Z][a-zA-Z0-9+.-]*:([\w.~:/?@!$&'()*+,;=-]|%[0-9a-fA-F]{2})*(#[\w.~:/?@!$&'()*+,;=-]*)?",
}


# A listed key, or the keys that an unlisted one is none of.
_Key = str | tuple[str, ...]


class _Inexpressible(Exception):
    """The schema can be enforced only on JSON."""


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
    return builder.finish(f"{_text(lead) + '?' if lead else ''} {builder.exact(opener)} ({' | '.join(calls)})")


def _text(text: str) -> str:
    # Lark's strings are JSON's, except that DEL must be escaped too.
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def _either(options: Iterable[str]) -> str:
    return f"({' | '.join(options)})"


@dataclass(frozen=True, slots=True)
class _Scope:
    """One tool's schema, and how its model writes values. `keyed` is None for JSON."""

    root: Schema
    keyed: KeyedArguments | None


class _Builder:
    def __init__(self, markers: Mapping[str, int]) -> None:
        self._markers = markers
        self._marker = re.compile(f"({'|'.join(map(re.escape, sorted(markers, key=len, reverse=True))) or '(?!)'})")
        self._lines = [_PREAMBLE]
        self._names: dict[str, str] = {}
        self._values: dict[tuple[int, int], str] = {}
        # Schemas nest deeper than Python's stack, so values wait here for their rules.
        self._pending: list[tuple[str, Schema, _Scope]] = []

    def finish(self, start: str) -> str:
        for name, node, scope in self._pending:
            options = (self._simple(branch, scope) for branch in self._branches(node, scope))
            self._lines.append(f"{name}: {' | '.join(options)}")
        return "\n".join([f"start: {start} ANY", *self._lines])

    def exact(self, markup: str) -> str:
        """Markup in which each marker may be its token or its letters."""
        parts = filter(None, self._marker.split(markup))
        return " ".join(f"({_text(p)} | <[{self._markers[p]}]>)" if p in self._markers else _text(p) for p in parts)

    def arguments(self, call: CallFormat, schema: Schema) -> str:
        if call.arguments:
            scope, close = _Scope(schema, call.arguments), self._loose("".join(pieces(call.close)[:1]))
            try:
                lists = [self._keyed_list(branch, scope) for branch in self._branches(schema, scope)]
                return f"{_either(lists)} {close}"
            except _Inexpressible:
                pass
        return f"WS? {self._value(schema, _Scope(schema, None))}"

    def _named(self, prefix: str, body: str) -> str:
        """A rule of its own, or with an upper-case prefix a terminal."""
        if prefix + body not in self._names:
            name = self._names[prefix + body] = f"{prefix}{len(self._names)}"
            self._lines.append(f"{name}: {body}")
        return self._names[prefix + body]

    def _loose(self, markup: str) -> str:
        """Markup with any white space before each of its pieces."""
        return " ".join(f"WS? {self.exact(piece)}" for piece in pieces(markup))

    def _value(self, node: Any, scope: _Scope) -> str:
        node = node if isinstance(node, dict) else _ANYTHING
        key = id(node), id(scope.keyed)
        if key not in self._values:
            self._values[key] = f"value{len(self._values)}"
            self._pending.append((self._values[key], node, scope))
        return self._values[key]

    def _branches(self, node: Any, scope: _Scope) -> Iterator[Schema]:
        """Schemas that together admit what `node` does. Each has one `type` or one `const`, or is left as it is."""
        pending, seen = [node], set()
        while pending:
            node = pending.pop()
            if node is False or id(node) in seen:
                continue
            seen.add(id(node))
            node = node if isinstance(node, dict) else _ANYTHING
            constraints = _CONSTRAINTS & node.keys()
            named = node.get("type", sorted(ALL_TYPES - {"integer"}))
            types = named if isinstance(named, list) else [named]
            if constraints == {"anyOf"} and ("type" not in node or node is scope.root):
                pending += node["anyOf"]
            elif constraints == {"$ref"} and (target := resolve(node["$ref"], scope.root)) is not None:
                pending.append(target)
            elif constraints in ({"enum"}, {"const"}):
                values = node["enum"] if "enum" in node else [node["const"]]
                yield from ({"const": value} for value in values if types_of_value(value) & {*types})
            elif constraints <= set().union(*_KEYWORDS.values()):
                yield from (node | {"type": each} for each in types)
            else:
                yield node

    def _kind(self, branch: Schema) -> str | None:
        """The one type of a branch that this builder can write out, which llguidance's JSON cannot do as freely."""
        constraints = _CONSTRAINTS & branch.keys()
        if constraints == {"const"}:
            return min(types_of_value(branch["const"]) - {"array", "object"}, default=None)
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
                values = [branch["const"]] if "const" in branch else [True, False]
                values = [None] if branch.get("type") == "null" else values
                return _either(_text(write(v)) for v in values for write in (json.dumps, repr)[: 1 + bool(scope.keyed)])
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
            return _text(key)
        return self._named("T", f"KEY & ~{_either(map(_text, key))}") if key else "KEY"

    def _pair(self, key: _Key, node: Any, scope: _Scope) -> str:
        if isinstance(key, str):
            keys = [_text(json.dumps(key, ensure_ascii=False))]
        else:
            others = "".join(f" & ~{_text(json.dumps(name, ensure_ascii=False))}" for name in key)
            keys = [self._named("T", r'/"([^"\\\x00-\x1f]|\\["\\nrt])*"/' + others)]
        if scope.keyed and (isinstance(key, tuple) or re.fullmatch(r"[\w.$@-]+", key)):
            quote = self.exact(scope.keyed.quote if scope.keyed.quote not in ("", *QUOTES) else "'")
            keys.append(f"{quote} {self._key(key)} {quote}")
            keys += [] if scope.keyed.quote in ("", *QUOTES) else [self._key(key)]
        return self._named("pair", f'WS? {_either(keys)} WS? ":" WS? {self._value(node, scope)}')

    def _keyed_list(self, branch: Schema, scope: _Scope) -> str:
        assert scope.keyed
        if self._kind(branch) != "object":
            raise _Inexpressible
        return self._members(branch, self._loose(scope.keyed.separator), lambda k, n: self._argument(k, n, scope))

    def _argument(self, key: _Key, node: Any, scope: _Scope) -> str:
        keyed = scope.keyed
        assert keyed
        strings, others = [], []
        for branch in self._branches(node, scope):
            if self._kind(branch) == "string":
                strings.append(branch)
            elif not keyed.quote and "string" in types_of(branch, scope.root):
                raise _Inexpressible
            else:
                others.append(self._simple(branch, scope))
        if keyed.quote:
            values = others + [self._quoted(branch, keyed, escapes=keyed.escapes) for branch in strings]
            options = [f"{self._loose(keyed.key_close)} WS? {_either(values)}"]
        else:
            options = self._tagged(strings, others, keyed)
        lead = self._loose(keyed.key_open) or "WS?"
        return self._named("argument", f"{lead} {self._key(key)} {_either(options)}")

    def _tagged(self, strings: list[Schema], others: list[str], keyed: KeyedArguments) -> list[str]:
        """The ways to go on from a key, where a string has no quotes."""
        close = keyed.value_close.strip()
        before = keyed.key_close[len(keyed.key_close.rstrip()) :]
        after = keyed.value_close[: keyed.value_close.index(close)]
        string_key_close = self._loose(keyed.string_key_close or keyed.key_close)
        bodies = list(map(_string_body, strings))
        if None in bodies:
            raise _Inexpressible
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
            options.append(f"{self._loose(keyed.key_close)} {padding} {_either(others)} {self._loose(close)}")
        return options

    def _closed_text(self, body: str, padding: str, close: str) -> str:
        """Text in which nothing is escaped, up to and with the first `close`."""
        text = f"({body} & ~(ANY {_text(close)} ANY))"
        options = [self._named("T", f"{text} {_text(padding + close)}")]
        before, *rest = self._marker.split(close)
        if rest:
            options.append(f"{self._named('T', f'{text} {_text(padding + before)}')} {self.exact(''.join(rest))}")
        return _either(options)

    def _quoted(self, branch: Schema, keyed: KeyedArguments | None, *, escapes: bool) -> str:
        """A string in each of the quotes that the format's reader takes."""
        body, options = _string_body(branch), []
        if keyed and keyed.quote not in ("", *QUOTES):
            options += [f"{self.exact(keyed.quote)} {self._closed_text(body, '', keyed.quote)}"] if body else []
        elif not escapes:
            if not body:
                raise _Inexpressible
            # With no escapes, a string may hold its own quote anywhere but before what ends a value.
            texts = {quote: rf"({body} & ~(ANY {_text(quote)} /\s*[,)]/ ANY))" for quote in QUOTES}
            return _either(self._named("T", f"{_text(q)} {text} {_text(q)}") for q, text in texts.items())
        if branch.keys().isdisjoint({"const", "format", "pattern"}):
            # llguidance's own strings admit few escapes.
            controls = "" if keyed else r"\x00-\x1f"
            for quote in QUOTES if keyed else QUOTES[:1]:
                character = rf"""[^{quote}\\{controls}]|\\["{quote}\\\/bfnrt]|{_CODE_POINT}"""
                options.append(self._named("T", f"/{quote}({character}){_count(branch)}{quote}/"))
            return _either(options)
        if keyed and body:
            options.append(self._named("T", rf""" "'" ({body} & /[^'\\]*/) "'" """))
        return _either([*options, self._json(branch, _Scope({}, None))])


def _count(branch: Schema) -> str:
    most = branch.get("maxLength")
    return f"{{{int(branch.get('minLength', 0))},{'' if most is None else int(most)}}}"


def _string_body(branch: Schema) -> str | None:
    """A terminal for the characters of a string, or None where only llguidance's JSON knows its constraints."""
    if "const" in branch:
        return _text(branch["const"])
    patterns = []
    if "format" in branch:
        patterns.append(_FORMATS.get(branch["format"]))
    if "pattern" in branch:
        patterns.append(_whole(branch["pattern"]))
    if "minLength" in branch or "maxLength" in branch:
        patterns.append(f"(?s:.{_count(branch)})")
    if None in patterns:
        return None
    terminals = [f"/{regex_to_lark(str(each), 'dw')}/" for each in patterns]
    return f"({' & '.join(terminals)})" if terminals else "ANY"


def _whole(pattern: str) -> str | None:
    """A schema's pattern may match anywhere. This one must match the whole string, and has no anchors."""
    starts, ends = pattern.startswith("^"), pattern.endswith("$") and not pattern.endswith("\\$")
    inner = pattern[starts : len(pattern) - ends]
    if re.search(r"[$^]", re.sub(r"\\.|\[[^\]]*\]", "", inner)):
        return None
    return f"{'' if starts else '(?s:.*)'}(?:{inner}){'' if ends else '(?s:.*)'}"
