"""Chat templates: rendering Jinja in a sandbox, and the templates that `--chat-template` can name."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

from jinja2 import TemplateError, TemplateSyntaxError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from tokenspool_shared.errors import Refusal, StartError


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training. Here it only has to be passed through."""

    tags = {"generation"}

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class ChatTemplate:
    """Has the filters, functions and white-space rules that templates on the Hub are written for.

    A source that does not compile raises `jinja2.TemplateSyntaxError`.
    """

    def __init__(self, source: str) -> None:
        self.source = source
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        environment.filters["tojson"] = _to_json
        environment.globals.update(raise_exception=_raise_exception, strftime_now=_strftime_now)
        self._template = environment.from_string(source)

    def render(self, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any]) -> str:
        defaults = {"add_generation_prompt": True, "tools": None, "documents": None}
        try:
            return self._template.render({**defaults, **variables, "messages": messages})
        except TemplateError as error:
            cause = str(error)[:300]
        except Exception as error:
            # A template is a program, and fails in any way that Python can. Such a message may quote the prompt.
            cause = f"it failed with a {type(error).__name__}. Check the messages and `chat_template_kwargs`."
        message = f"The model's chat template cannot render this conversation: {cause}"
        raise Refusal("invalid_value", message, param="messages")


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    # Jinja's own filter escapes HTML and sorts keys, and models were trained on neither.
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def _strftime_now(pattern: str) -> str:
    return datetime.now().strftime(pattern)


_PROBE = "What is a spool?"


@dataclass(frozen=True, slots=True)
class _Layout:
    """Each role's turn, with `{}` for its content and `</s>` for the model's own end token."""

    system: str
    user: str
    assistant: str
    # What makes the model answer, and the text with which it ends its turn or begins the user's.
    cue: str
    ends: tuple[str, ...] = ()

    def source(self) -> str:
        turns = {"system": self.system, "user": self.user, "assistant": self.assistant}
        branches = "".join(
            f"{{% if message.role == '{role}' %}}{_expression(turn)}{{% endif %}}" for role, turn in turns.items()
        )
        return _each_message(branches, self.cue)


def _expression(text: str) -> str:
    literal = json.dumps(text).replace("{}", '" ~ message.content ~ "').replace("</s>", '" ~ eos_token ~ "')
    return "{{ " + literal + " }}"


def _each_message(body: str, cue: str) -> str:
    return (
        "{% for message in messages %}" + body + "{% endfor %}"
        "{% if add_generation_prompt %}" + _expression(cue) + "{% endif %}"
    )


def _tagged(turn: str, system: str, user: str, assistant: str, end: str) -> _Layout:
    """A layout whose turns differ only in the role's name, which stands for `ROLE`."""
    turns = [turn.replace("ROLE", role) for role in (system, user, assistant)]
    return _Layout(turns[0], turns[1], turns[2], cue=turns[2].partition("{}")[0], ends=(end,))


_OPENCHAT = _Layout(
    system="{}<|end_of_turn|>",
    user="GPT4 Correct User: {}<|end_of_turn|>",
    assistant="GPT4 Correct Assistant: {}<|end_of_turn|>",
    cue="GPT4 Correct Assistant:",
    ends=("<|end_of_turn|>",),
)
_LAYOUTS = {
    "alpaca": _Layout(
        "{}\n\n", "### Instruction:\n{}\n\n", "### Response:\n{}</s>\n\n", "### Response:\n", ("\n### Instruction:",)
    ),
    "chatml": _tagged("<|im_start|>ROLE\n{}<|im_end|>\n", "system", "user", "assistant", "<|im_end|>"),
    "command-r": _tagged(
        "<|START_OF_TURN_TOKEN|><|ROLE_TOKEN|>{}<|END_OF_TURN_TOKEN|>",
        "SYSTEM",
        "USER",
        "CHATBOT",
        "<|END_OF_TURN_TOKEN|>",
    ),
    "openchat": _OPENCHAT,
    "phind": _Layout(
        "### System Prompt\n{}\n\n",
        "### User Message\n{}\n\n",
        "### Assistant\n{}\n\n",
        "### Assistant\n",
        ("\n### User Message",),
    ),
    "starling": _OPENCHAT,
    "tess": _Layout("SYSTEM: {}\n", "USER: {}\n", "ASSISTANT: {}\n", "ASSISTANT:", ("\nUSER:",)),
    "vicuna": _Layout("{} ", "USER: {} ", "ASSISTANT: {}</s>", "ASSISTANT:", ("USER:",)),
    "zephyr": _tagged("<|ROLE|>\n{}</s>\n", "system", "user", "assistant", "\n<|user|>"),
}
# Mistral has no system turn: that text opens the instruction which follows it.
_MISTRAL = _each_message(
    "{% if message.role == 'assistant' %}"
    + _expression(" {}</s>")
    + "{% else %}{% if loop.first or loop.previtem.role != 'system' %}{{ '[INST] ' }}{% endif %}"
    "{{ message.content }}{{ '\\n\\n' if message.role == 'system' and not loop.last else ' [/INST]' }}{% endif %}",
    cue="",
)
_BUILT_IN = {name: (layout.source(), layout.ends) for name, layout in _LAYOUTS.items()}
_BUILT_IN["mistral"] = (_MISTRAL, ("[INST]",))
TEMPLATE_NAMES = tuple(sorted(_BUILT_IN))


def named_template(name: str) -> tuple[ChatTemplate, tuple[str, ...]]:
    """The template and the strings that end its turns, or a `StartError`."""
    if name.lower() in _BUILT_IN:
        source, ends = _BUILT_IN[name.lower()]
        return ChatTemplate(source), ends
    try:
        template = ChatTemplate(Path(name).expanduser().read_text(encoding="utf-8-sig"))
        rendered = template.render([{"role": "user", "content": _PROBE}], {"bos_token": "", "eos_token": ""})
    except (OSError, ValueError) as error:
        cause = error.strerror if isinstance(error, OSError) else "it is not UTF-8 text"
        raise StartError(
            f"--chat-template {name!r} is neither a built-in template nor a readable file ({cause}). "
            f"Name a Jinja file or one of: {', '.join(TEMPLATE_NAMES)}."
        ) from None
    except TemplateSyntaxError as error:
        raise StartError(f"--chat-template {name!r} is not valid Jinja. Line {error.lineno}: {error.message}") from None
    except Refusal as error:
        raise StartError(f"--chat-template {name!r} fails on a single user message. {error}") from None
    if _PROBE not in rendered:
        raise StartError(f"--chat-template {name!r} leaves out the user's message. It must loop over `messages`.")
    # A file does not say how its turns end, but most use a built-in template's marker.
    markers = {end for _, ends in _BUILT_IN.values() for end in ends if end.startswith("<|")}
    return template, tuple(sorted(marker for marker in markers if marker in template.source))
