"""Writes markup and strings in llguidance's Lark."""

import json
import re
from collections.abc import Iterable, Mapping

from llguidance import regex_to_lark

from tokenspool_worker.text.output.format import KeyedArguments, pieces
from tokenspool_worker.text.tools.schemas import Schema
from tokenspool_worker.text.tools.values import QUOTES

STRING_KEYWORDS = ("minLength", "maxLength", "pattern", "format")
# White space is bounded, since a small model would pad for ever.
_PREAMBLE = r"""ANY: /(?s:.*)/
WS: /[ \t]{1,2}| ?\n\n?[ \t]{0,24}/
KEY: /[A-Za-z0-9_.$@-]+/"""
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


class Inexpressible(Exception):
    """The schema can be enforced only on JSON."""


def literal(text: str) -> str:
    # Lark's strings are JSON's, except that DEL must be escaped too.
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def either(options: Iterable[str]) -> str:
    return f"({' | '.join(options)})"


class LarkWriter:
    """Collects a grammar's rules. `markers` are the pieces of markup that are single tokens."""

    def __init__(self, markers: Mapping[str, int]) -> None:
        self._markers = markers
        self._marker = re.compile(f"({'|'.join(map(re.escape, sorted(markers, key=len, reverse=True))) or '(?!)'})")
        self._lines = [_PREAMBLE]
        self._names: dict[str, str] = {}

    def exact(self, markup: str) -> str:
        """Markup in which each marker may be its token or its letters."""
        parts = filter(None, self._marker.split(markup))
        return " ".join(f"({literal(p)} | <[{self._markers[p]}]>)" if p in self._markers else literal(p) for p in parts)

    def _named(self, prefix: str, body: str) -> str:
        """A rule of its own, or with an upper-case prefix a terminal."""
        if prefix + body not in self._names:
            name = self._names[prefix + body] = f"{prefix}{len(self._names)}"
            self._lines.append(f"{name}: {body}")
        return self._names[prefix + body]

    def _loose(self, markup: str) -> str:
        """Markup with any white space before each of its pieces."""
        return " ".join(f"WS? {self.exact(piece)}" for piece in pieces(markup))

    def _closed_text(self, body: str, padding: str, close: str) -> str:
        """Text in which nothing is escaped, up to and with the first `close`."""
        text = f"({body} & ~(ANY {literal(close)} ANY))"
        options = [self._named("T", f"{text} {literal(padding + close)}")]
        before, *rest = self._marker.split(close)
        if rest:
            options.append(f"{self._named('T', f'{text} {literal(padding + before)}')} {self.exact(''.join(rest))}")
        return either(options)

    def _quoted(self, branch: Schema, keyed: KeyedArguments | None, *, escapes: bool) -> str:
        """A string in each of the quotes that the format's reader takes."""
        body, options = string_body(branch), []
        if keyed and keyed.quote not in ("", *QUOTES):
            options += [f"{self.exact(keyed.quote)} {self._closed_text(body, '', keyed.quote)}"] if body else []
        elif not escapes:
            if not body:
                raise Inexpressible
            # With no escapes, a string may hold its own quote anywhere but before what ends a value.
            texts = {quote: rf"({body} & ~(ANY {literal(quote)} /\s*[,)]/ ANY))" for quote in QUOTES}
            return either(self._named("T", f"{literal(q)} {text} {literal(q)}") for q, text in texts.items())
        if branch.keys().isdisjoint({"enum", "format", "pattern"}):
            # llguidance's own strings admit few escapes.
            controls = "" if keyed else r"\x00-\x1f"
            for quote in QUOTES if keyed else QUOTES[:1]:
                character = rf"""[^{quote}\\{controls}]|\\["{quote}\\\/bfnrt]|{_CODE_POINT}"""
                options.append(self._named("T", f"/{quote}({character}){_count(branch)}{quote}/"))
            return either(options)
        if keyed and body:
            options.append(self._named("T", rf""" "'" ({body} & /[^'\\]*/) "'" """))
        keywords = {key: branch[key] for key in ("type", "enum", *STRING_KEYWORDS) if key in branch}
        return either([*options, self._named("json", f"%json {json.dumps(keywords)}")])


def _count(branch: Schema) -> str:
    most = branch.get("maxLength")
    return f"{{{int(branch.get('minLength', 0))},{'' if most is None else int(most)}}}"


def string_body(branch: Schema) -> str | None:
    """A terminal for the characters of a string, or None where only llguidance's JSON knows its constraints."""
    if "enum" in branch:
        return either(map(literal, branch["enum"]))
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
