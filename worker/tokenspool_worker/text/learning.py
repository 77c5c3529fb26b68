"""Learns a model's output format from its chat template.

The template renders assistant turns that hold marker values. What stands around the markers, once the generation
prompt is taken away, is the format. A sample is then rendered and read back, and a format that fails is not used.
"""

import json
import logging
import re
from collections.abc import Mapping
from dataclasses import replace
from itertools import permutations, takewhile
from typing import Any

from tokenspool_shared.outputs import ToolCall
from tokenspool_shared.requests import Message, Tool
from tokenspool_worker.text.output.cursor import END, Cursor
from tokenspool_worker.text.output.format import CALL_ID, NAME, TAG, CallFormat, KeyedArguments, OutputFormat
from tokenspool_worker.text.output.transcript import Transcript
from tokenspool_worker.text.prompt.conversation import ChatFormat
from tokenspool_worker.text.prompt.turns import Renderer, short_id
from tokenspool_worker.text.reader import Expectation, Reader
from tokenspool_worker.text.tokenizer import Tokenizer
from tokenspool_worker.text.tools.rules import CallRules
from tokenspool_worker.text.tools.values import QUOTES

logger = logging.getLogger(__name__)

_QUESTION, _THOUGHT, _ANSWER, _FIRST, _SECOND = "zqask", "zqthink", "zqsay", "zqfirst", "zqsecond"
_STRINGS, _NUMBERS = {"zqka": "zqva", "zqkb": "zqvb"}, {"zqka": 71717, "zqkb": 82828}
_SAMPLE = {"code": "007", "count": 5, "items": [1, ["x"], {"y": True}], "text": 'Say "hi",\nthen <stop>.'}
_SAMPLE_TYPES = {"code": "string", "count": "integer", "items": "array", "text": "string"}
_SCHEMA = {"type": "object", "properties": {key: {"type": each} for key, each in _SAMPLE_TYPES.items()}}
_TOOLS = [Tool(name=name, description="A tool.", parameters=_SCHEMA) for name in (_FIRST, _SECOND)]
_THINKING = {"enable_thinking": True, "thinking": True}
# Markup is compared in whole tags and words, so that `<think>` and `<tool_call>` have nothing in common.
_UNIT = re.compile(rf"{TAG.pattern}|{NAME}|{CALL_ID}|\w+|[\s\S]")
_ENVELOPE_START = re.compile(r'\{[^{}]*"(\w+)":\s*"\Z')


def learn_chat_format(tokenizer: Tokenizer) -> ChatFormat:
    """Learn what a model's template shows, check it, and log what was found."""
    renderers = (Renderer(tokenizer), Renderer(tokenizer, parts=True))
    renderer = next((each for each in renderers if _ANSWER in _Probe(each).turn(content=_ANSWER)), None)
    if renderer is None:
        return ChatFormat(renderers[0])
    chat = _with_calls(_with_thought_and_answer(renderer))
    chat = replace(chat, output=chat.output.model_copy(update={"markers": _markers(chat.output, tokenizer)}))
    output = chat.output
    thought = f"{output.thought_open.strip()}…{output.thought_close.strip()}" if chat.thinks else "none"
    calls = repr(chat.example) if chat.example else "described in the prompt, as the template shows none that read back"
    logger.info("The model's output format. Thought: %s. Tool calls: %s", thought, calls)
    return chat


class _Probe:
    """Renders one question and the assistant's turn after it. What the template cannot render is empty."""

    def __init__(self, renderer: Renderer, tools: list[Tool] | None = None) -> None:
        self._renderer = renderer
        self._tools = tools or []

    def render(self, *turns: Message, **variables: Any) -> str:
        try:
            messages = [Message(role="user", content=_QUESTION), *turns]
            return self._renderer.render(messages, self._tools, _THINKING | variables)
        except Exception:
            # An outside engine's tokenizer may fail in any way.
            return ""

    def whole_turn(self, **fields: Any) -> str:
        """All that follows the question."""
        turn = Message(role="assistant", **fields)
        return self.render(turn, add_generation_prompt=False).partition(_QUESTION)[2]

    def turn(self, **fields: Any) -> str:
        """What the model would write: the turn without the generation prompt."""
        prompt, text = self.render(), self.whole_turn(**fields)
        cue = prompt.partition(_QUESTION)[2]
        text = text.removeprefix(_common_prefix(cue, text))
        # Some templates end with the generation prompt, asked for or not.
        always_cues = prompt == self.render(add_generation_prompt=False)
        return text.removesuffix(_common_suffix(cue, text)) if always_cues else text

    def calls(self, output: OutputFormat, *calls: tuple[str, Mapping[str, Any]]) -> str:
        """A turn of calls, without the empty thought or answer that may come before them."""
        made = [ToolCall(id=name, name=name, arguments=json.dumps(arguments)) for name, arguments in calls]
        before, name, rest = self.turn(tool_calls=made).partition(calls[0][0])
        if (close := output.thought_close.strip()) in before:
            before = before.rpartition(close)[2].removeprefix(output.thought_close.partition(close)[2])
        before = before.removeprefix(output.separator)
        return before + name + rest if name else ""


def _with_thought_and_answer(renderer: Renderer) -> ChatFormat:
    probe, source = _Probe(renderer), renderer.tokenizer.chat_template or ""
    call = ToolCall(id=_FIRST, name=_FIRST, arguments="{}")
    # Some templates show a thought only beside calls.
    thoughts = (
        _shown_thought(probe.whole_turn(reasoning=_THOUGHT, content=_ANSWER))
        or _shown_thought(_Probe(renderer, _TOOLS).whole_turn(reasoning=_THOUGHT, tool_calls=[call]))
        or _stripped_thought(probe, source)
    )
    output = OutputFormat(thought_open=thoughts[0], thought_close=thoughts[1]) if thoughts else OutputFormat()
    close = output.thought_close.strip()
    before, _, after = probe.turn(content=_ANSWER).partition(_ANSWER)
    header = before.rpartition(close)[2]
    fields: dict[str, Any] = {"padded": after.startswith("\n") and bool(TAG.search(after))}
    if _last_tag(header) and header.endswith(_last_tag(header)):
        fields["answer_open"] = header
        opener, shown, rest = probe.turn(reasoning=_THOUGHT, content=_ANSWER).partition(_THOUGHT)
        if shown:
            separator = rest.partition(_ANSWER)[0].partition(close)[2].removesuffix(header)
            fields |= {"thought_open": opener, "separator": separator}
    ends = [tag for tag in TAG.findall(after) if tag != close][:1]
    chat = ChatFormat(renderer, output.model_copy(update=fields), bool(thoughts) or close in source, tuple(ends))

    sample = probe.turn(reasoning=_THOUGHT, content=_ANSWER)
    _, shown, rest = sample.partition(_THOUGHT)
    read = _read_back(chat, chat.output.thought_open + shown + rest if shown else sample.rpartition(close)[2])
    if (read.reasoning.whole(), read.text.whole().strip()) == (shown, _ANSWER):
        return chat
    logger.warning("The chat template's own answer does not read back, so only <think> tags are looked for")
    return ChatFormat(renderer, thinks="</think>" in source)


def _shown_thought(turn: str) -> tuple[str, str] | None:
    before, _, after = turn.partition(_THOUGHT)
    opener, close = _last_tag(before), re.match(rf"\s*(?:{TAG.pattern})\s*", after)
    return (before[before.rindex(opener) :], close[0]) if opener and close else None


def _stripped_thought(probe: _Probe, source: str) -> tuple[str, str] | None:
    """A template that shows no thought may still cut one out of an earlier answer. Its tags share their letters."""
    for opener, close in permutations(dict.fromkeys(TAG.findall(source)), 2):
        if re.findall(r"\w+", opener) == re.findall(r"\w+", close) and "/" not in opener:
            turn = Message(role="assistant", content=opener + _THOUGHT + close + _ANSWER)
            text = probe.render(turn, Message(role="user", content=_QUESTION))
            if _ANSWER in text and _THOUGHT not in text:
                label = re.search(rf"{re.escape(opener)}(\w+)\\n", source)
                return opener + (f"{label[1]}\n" if label else ""), close
    return None


def _with_calls(chat: ChatFormat) -> ChatFormat:
    prompt = _Probe(chat.renderer, _TOOLS).render()
    for renderer in (chat.renderer, replace(chat.renderer, text_arguments=True)):
        probe = _Probe(renderer, _TOOLS)
        if not (learned := _call_format(probe, chat.output)):
            continue
        calls, end = learned
        output = chat.output.model_copy(update={"calls": calls})
        example = probe.calls(output, ("tool_name", {"parameter": "value"})).partition(end or END)[0].strip()
        ends = tuple(dict.fromkeys(filter(None, (*chat.ends, end))))
        found = ChatFormat(renderer, output, chat.thinks, ends, _SECOND in prompt, example)
        read = _read_back(found, probe.calls(output, (_FIRST, _SAMPLE)))
        read_calls = [(call.name, _parsed(call.arguments)) for call in read.calls()]
        if read_calls == [(_FIRST, _SAMPLE)] and not read.text.whole():
            return found
    # A template that shows no calls may still ask for the ones that we would describe.
    return replace(chat, lists_tools=all(word in prompt for word in (_SECOND, "<tool_call>", '"arguments"')))


def _call_format(probe: _Probe, output: OutputFormat) -> tuple[CallFormat, str] | None:
    """The format of calls, and the tag that ends a turn of them."""

    def render(*calls: tuple[str, Mapping[str, Any]]) -> tuple[str, str]:
        """The text before the first name, and after it."""
        text = probe.calls(output, *calls).replace(short_id(_FIRST), CALL_ID).replace(short_id(_SECOND), CALL_ID)
        opener, _, rest = text.partition(_FIRST)
        return opener, rest.replace(_FIRST, NAME)

    opener, rest = render((_FIRST, _NUMBERS))
    parts = _around(rest, _NUMBERS)
    string_parts = _around(render((_FIRST, _STRINGS))[1], _STRINGS)
    if not parts or not string_parts:
        return None
    keyed = None
    if found := re.search(r'\{\s*"zqka":\s*71717,\s*"zqkb":\s*82828\s*\}', rest):
        head, after = rest[: found.start()], rest[found.end() :]
    else:
        keyed = _keyed_arguments(parts, string_parts, escapes="zq\\n" in render((_FIRST, {"zqka": "zq\n"}))[1])
        head, after = parts[0].removesuffix(keyed.key_open), parts[-1].removeprefix(keyed.value_close)
    joint, several, _ = render((_FIRST, _NUMBERS), (_SECOND, _NUMBERS))[1][len(rest) - len(after) :].partition(_SECOND)
    fields = {"head": head}
    if (envelope := _ENVELOPE_START.search(opener)) and (key := re.search(r'"(\w+)":\s*\Z', head)):
        fields = {"name_key": envelope[1], "arguments_key": key[1]}
        opener, after = opener[: envelope.start()], after.partition("}")[2]
        joint = _ENVELOPE_START.sub("", joint.partition("}")[2])
    each_open = _common_suffix(opener, joint) if several else opener
    close = _common_prefix(joint.removesuffix(each_open), after) if several else ""
    end = _last_tag(after.removeprefix(close))
    tail = after.removeprefix(close).partition(end or END)[0]
    fields |= {"close": close, "section_close": tail} if several else {"close": tail}
    fields |= {"between": joint.removesuffix(each_open).removeprefix(close)} if several else {}
    return CallFormat(section_open=opener.removesuffix(each_open), open=each_open, arguments=keyed, **fields), end


def _around(text: str, arguments: Mapping[str, Any]) -> tuple[str, ...] | None:
    """The five stretches of markup around two keys and their values."""
    markers = (str(marker) for pair in arguments.items() for marker in pair)
    found = re.fullmatch("(.*)" + "(.*)".join(markers) + "(.*)", text, re.DOTALL)
    return found.groups() if found else None


def _keyed_arguments(numbers: tuple[str, ...], strings: tuple[str, ...], *, escapes: bool) -> KeyedArguments:
    head, key_close, joint, _, after = numbers
    key_open = _common_suffix(head, joint)
    value_close = _common_prefix(joint.removesuffix(key_open), after)
    quote = strings[2].removesuffix(joint)
    return KeyedArguments(
        key_open=key_open,
        key_close=key_close,
        string_key_close=strings[1] if strings[1] != key_close + quote else "",
        value_close=value_close,
        separator=joint.removesuffix(key_open).removeprefix(value_close),
        quote=quote,
        escapes=escapes and quote in QUOTES,
    )


def _read_back(chat: ChatFormat, text: str) -> Transcript:
    for end in chat.ends:
        text = text.partition(end)[0]
    rules = CallRules(names=[_FIRST]) if chat.output.calls else None
    transcript = Transcript("")
    expected = Expectation(chat.output, rules=rules, schemas={_FIRST: _SCHEMA})
    Reader(expected, Cursor(), transcript, None).push(text + END)
    return transcript


def _parsed(arguments: str) -> Any:
    try:
        return json.loads(arguments)
    except ValueError:
        return None


def _markers(output: OutputFormat, tokenizer: Tokenizer) -> dict[str, int]:
    """A token inside a tag counts too, as in DeepSeek's."""
    inner = (each for text in output.markup for each in tokenizer.encode(text, add_special_tokens=False))
    special = {tokenizer.decode([each]): each for each in inner if tokenizer.is_special(each)}
    tags = {tag: tokenizer.token_id(tag) for text in output.markup for tag in TAG.findall(text)}
    return special | {tag: token_id for tag, token_id in tags.items() if token_id is not None}


def _last_tag(text: str) -> str:
    return str(["", *TAG.findall(text)][-1])


def _common_prefix(first: str, second: str) -> str:
    return "".join(_common(_UNIT.findall(first), _UNIT.findall(second)))


def _common_suffix(first: str, second: str) -> str:
    return "".join(_common(_UNIT.findall(first)[::-1], _UNIT.findall(second)[::-1])[::-1])


def _common(first: list[str], second: list[str]) -> list[str]:
    return [unit for unit, _ in takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False))]
