"""Real chat templates, from the installed `trl` package, and the turns that they write."""

import json
import re
from functools import cache
from importlib.metadata import distribution

from transformers.utils.chat_template_utils import render_jinja_template

from tests.worker.text.scripts import HELLO, PieceTokenizer, make_job

FOLDER = distribution("trl").locate_file("trl/chat_templates")
ALL = sorted(path.stem for path in FOLDER.glob("*.jinja"))
# One template for each way of writing calls.
FAMILIES = [
    *("qwen2_5", "qwen3", "qwen3_5_think", "qwen3_coder_v2", "llama3_1", "mistral_large_4", "deepseekv3_v5"),
    *("deepseekv3_v4", "deepseekv4_1_flash", "gemma4_v5", "glm4moe", "glm5_1", "gptoss", "inkling", "laguna"),
    *("lfm2_2_5", "lfm2_v2", "muse_spark", "olmo3_instruct"),
]
TOOLS = [
    {
        "name": "weather",
        "description": "Today's weather.",
        "parameters": {"type": "object", "properties": {"city": {"enum": ["Oslo", "Lima"]}}, "required": ["city"]},
    },
    {"name": "time"},
]
_TAG = re.compile(r"<[|｜/]?[\w▁|\"]+[|｜]?>|\[/?[A-Z_]{4,}\]|｜DSML｜")


@cache
def source(name):
    return (FOLDER / f"{name}.jinja").read_text(encoding="utf-8")


@cache
def tokenizer_for(name, special=True):
    """Every tag in the template is a special token, or else none is."""
    tags = set(_TAG.findall(source(name))) if special else ()
    return PieceTokenizer(sorted(tags, key=lambda tag: (-len(tag), tag)), source(name))


def job_for(name, special=True, info=None, **fields):
    return make_job(tokenizer_for(name, special), info={"context": 20_000} | (info or {}), **{"tools": TOOLS} | fields)


def calls_of(choice):
    return [(call.name, json.loads(call.arguments)) for call in choice.tool_calls]


def own_turn(name, job, content="", thought=None, calls=()):
    """What a model writes after the job's prompt, by its template as transformers renders it. None if that fails."""
    tools = [{"type": "function", "function": tool.model_dump(exclude={"strict"})} for tool in job.request.tools]
    for tool in tools:
        tool["function"]["description"] = tool["function"]["description"] or ""
        tool["function"]["parameters"] = tool["function"]["parameters"] or {"type": "object", "properties": {}}
    variables = {"bos_token": "<s>", "eos_token": "</s>", "tools": tools or None, **job.request.template_kwargs}
    variables["thinking"] = variables.get("enable_thinking", False)

    def render(*turns, parts, **more):
        messages = [
            each | {"content": [{"type": "text", "text": each["content"]}]} if parts else each for each in turns
        ]
        [text], _ = render_jinja_template([messages], chat_template=source(name), **variables, **more)
        return text.rpartition("Hello")[2] if "Hello" in text else None

    for parts, as_text in ((False, False), (False, True), (True, False)):
        turn = {"role": "assistant", "content": content}
        turn |= dict.fromkeys(("reasoning_content", "thinking", "reasoning"), thought) if thought else {}
        functions = [{"name": n, "arguments": json.dumps(each) if as_text else each} for n, each in calls]
        made = [{"id": f"call0000{i}", "type": "function", "function": each} for i, each in enumerate(functions)]
        try:
            cue = render(*HELLO, parts=parts, add_generation_prompt=True)
            whole = render(*HELLO, turn | ({"tool_calls": made} if made else {}), parts=parts)
        except Exception:
            continue
        if cue is not None and whole is not None:
            return _after(cue, whole)
    return None


def _after(cue, whole):
    length = next((place for place, pair in enumerate(zip(cue, whole, strict=False)) if len({*pair}) > 1), len(cue))
    shared = re.sub(r"<[^<>]*\Z", "", cue[:length])
    # One template ends even a finished turn with its cue.
    text = whole[len(shared) :].removesuffix(cue)
    # The prompt opens a thought that the template leaves out of a finished turn, or leaves to its text to close.
    return "</think>" + text if cue.rstrip().endswith("<think>") and "</think>" not in text else text
