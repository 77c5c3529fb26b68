"""Keeps a token that a client's text spells from becoming that token, so that no message can forge a turn.

Before the template runs, a mark goes after the first character of each such spelling. The prompt is then tokenized in
pieces that end at the marks. The template's own markup has none, and a prompt without any is tokenized whole.
"""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from itertools import groupby, pairwise
from typing import Any

from tokenspool_shared.errors import Refusal
from tokenspool_shared.outputs import ToolCall
from tokenspool_shared.requests import GenerateRequest, Message, Tool
from tokenspool_worker.text.output.format import TAG, OutputFormat
from tokenspool_worker.text.prompt.turns import Renderer, parsed
from tokenspool_worker.text.tokenizer import Tokenizer

# Printable, so that a template's `tojson` and `string` leave it alone. Where a client writes it, it is doubled.
_MARK = "\u2bd1"
_MARKS = re.compile(f"({_MARK}{_MARK}?)")
# What history.py and conversation.py write for a template that cannot show tools.
_OWN_TAGS = "<tools></tools><tool_call></tool_call><tool_response></tool_response>"


class Escaper:
    """Escapes requests for one model, and tokenizes the prompts that are rendered from them."""

    def __init__(self, renderer: Renderer, output: OutputFormat, ends: Iterable[str], vocab_size: int) -> None:
        tokenizer = self._tokenizer = renderer.tokenizer
        special = set(_special_spellings(tokenizer, vocab_size))
        markup = "\n".join([tokenizer.chat_template or "", _sample(renderer), _OWN_TAGS, *output.markup])
        tokens = special | {tag for tag in TAG.findall(markup) if tokenizer.token_id(tag) is not None}
        # Templates look for these in an earlier answer, and system prompts teach them. None opens or ends a turn.
        within_turn = set(output.tags) - special | {output.thought_open.strip(), output.thought_close.strip()}
        within_turn = set() if output.answer_open else within_turn - set(ends)
        self._whole = _starts(tokens, cut_off=False)
        self._in_input = _starts(tokens, cut_off=True)
        self._in_answer = _starts(tokens - within_turn, cut_off=True)
        self._anchor = self._encode("\n")

    def escape(self, request: GenerateRequest) -> GenerateRequest:
        """The request with marks in all that a template may show. It serves for rendering only."""
        grammar = request.grammar
        fields = {
            "messages": [self._message(message) for message in request.messages or ()],
            "tools": [self._tool(tool) for tool in request.tools],
            "template_kwargs": self._value(request.template_kwargs),
            "grammar": grammar and grammar.model_copy(update={"json_schema": self._value(grammar.json_schema)}),
        }
        return request.model_copy(update=fields)

    def encode(self, prompt: str) -> list[int]:
        if _MARK not in prompt:
            return self._encode(prompt)
        parts, places, length = [], [], 0
        for part in _MARKS.split(prompt):
            if part == _MARK:
                places.append(length)
            else:
                parts.append(_MARK if part == 2 * _MARK else part)
                length += len(parts[-1])
        text = "".join(parts)
        # A text that ended in the start of a token was marked in case the next one would complete it.
        cuts = [*(place for place in places if self._whole.match(text, place - 1)), len(text)]
        token_ids, encode_rest = self._encode(text[: cuts[0]]), cache(self._encode_rest)
        for start, end in pairwise(cuts):
            token_ids += encode_rest(text[start:end])
        return token_ids

    def _encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False)

    def _encode_rest(self, text: str) -> list[int]:
        """SentencePiece puts a space before a text, so these tokens are taken from after a line break."""
        token_ids, count = self._encode("\n" + text), len(self._anchor)
        return token_ids[count:] if token_ids[:count] == self._anchor else self._encode(text)

    def _message(self, message: Message) -> Message:
        in_content = self._in_answer if message.role in ("assistant", "system") else self._in_input
        fields = {
            "content": _marked(message.content, in_content),
            "reasoning": message.reasoning and _marked(message.reasoning, self._in_input),
            "name": message.name and _marked(message.name, self._in_input),
            "tool_calls": message.tool_calls and [self._call(call) for call in message.tool_calls],
        }
        return message.model_copy(update=fields)

    def _tool(self, tool: Tool) -> Tool:
        return tool.model_copy(update=self._value(vars(tool)) | {"name": self._key(tool.name)})

    def _call(self, call: ToolCall) -> ToolCall:
        """JSON's escapes can hide a spelling from a search of the text, and a template would undo them."""
        value = parsed(call)["arguments"]
        if value is not call.arguments and (escaped := self._value(value)) != value:
            arguments = json.dumps(escaped, ensure_ascii=False)
        else:
            arguments = self._value(call.arguments)
        return call.model_copy(update={"name": self._key(call.name), "arguments": arguments})

    def _value(self, value: Any) -> Any:
        if isinstance(value, str):
            return _marked(value, self._whole)
        if isinstance(value, dict):
            return {self._key(key): self._value(each) for key, each in value.items()}
        return list(map(self._value, value)) if isinstance(value, list) else value

    def _key(self, key: str) -> str:
        """Templates write `<KEY>` and `<parameter=KEY>`, which may supply a token's first and last character."""
        # Templates also sort keys and look them up, so a word gets no mark before it.
        completes = not key[:1].isalnum() and self._whole.match(f"<{key}>")
        return _MARK * bool(completes) + _marked(key, self._in_input)


def _marked(text: str, starts: re.Pattern[str]) -> str:
    return starts.sub(lambda found: found[0] + _MARK, text.replace(_MARK, 2 * _MARK))


def _special_spellings(tokenizer: Tokenizer, vocab_size: int) -> Iterator[str]:
    for token_id in filter(tokenizer.is_special, range(vocab_size)):
        text = tokenizer.token_bytes(token_id).decode(errors="replace").strip()
        # SentencePiece's mark for a space may stand in a token's name.
        yield from (text, text.replace(" ", "▁"))


def _sample(renderer: Renderer) -> str:
    """A template may put a tag together, as from a role's name, so that its source does not show it."""
    turns = [Message.model_validate({"role": role, "content": "a"}) for role in ("system", "user", "assistant", "user")]
    for messages in (turns, turns[1:]):
        with suppress(Refusal):
            return renderer.render(messages, [], {})
    return ""


def _starts(tokens: Iterable[str], *, cut_off: bool) -> re.Pattern[str]:
    """Matches the first character of each token. With `cut_off`, also of one that the text's end cuts short."""

    def branches(words: list[str]) -> Iterator[tuple[str, str]]:
        # A tree of prefixes keeps a search fast among a thousand reserved tokens.
        for first, group in groupby(words, key=lambda word: word[0]):
            rests = [word[1:] for word in group]
            options = [] if "" in rests else [*map("".join, branches(rests)), *[r"\s*\Z"] * cut_off]
            yield re.escape(first), f"(?:{'|'.join(options)})"

    words = sorted(token for token in tokens if len(token) > 1)
    return re.compile("|".join(f"{first}(?={rest})" for first, rest in branches(words)) or "(?!)")
