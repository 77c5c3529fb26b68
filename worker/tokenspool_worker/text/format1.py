"""Tool calls in the plans of data format 1, which knew four formats by name.

Such a plan is read as the description that it stands for. A new plan that a worker of format 1 would continue rightly
names its format as well, so that a rolling update can move the job either way.
"""

from typing import Literal

from tokenspool_shared.frozen import Frozen
from tokenspool_worker.text.output.format import CALL_ID, DESCRIBED_CALLS, CallFormat, OutputFormat, pieces
from tokenspool_worker.text.tools.rules import CallRules, EagerGrammars

Name = Literal["hermes", "llama3", "mistral", "json"]
_FORMATS: dict[Name, CallFormat] = {
    "hermes": DESCRIBED_CALLS,
    "llama3": CallFormat(open="<|python_tag|>", name_key="name", arguments_key="parameters"),
    "mistral": CallFormat(open="[TOOL_CALLS]", head=f"[CALL_ID]{CALL_ID}[ARGS]"),
    "json": CallFormat(name_key="name", arguments_key="arguments"),
}


class ToolUse(Frozen):
    format: Name
    names: list[str]
    parallel: bool = True
    strict: EagerGrammars | None = None

    def upgraded(self) -> tuple[OutputFormat, CallRules]:
        rules = CallRules(
            names=self.names,
            most=None if self.parallel else 1,
            streamed=not self.strict or self.strict.streamed,
            strays="at_start" if self.format in ("llama3", "json") else "after_call",
            eager=self.strict,
        )
        return OutputFormat(calls=_FORMATS[self.format]), rules


def reads_alike(output: OutputFormat) -> bool:
    """Whether a worker of format 1 tells thought from answer as this format does."""
    thought = output.thought_open.strip(), output.thought_close.strip()
    return thought == ("<think>", "</think>") and not (output.answer_open or output.padded)


def tool_use(output: OutputFormat, rules: CallRules) -> ToolUse | None:
    """These rules as a worker of format 1 knows them, if it does."""
    calls = output.calls or DESCRIBED_CALLS
    opener = pieces(calls.section_open + calls.open)[:1]
    names: dict[tuple[str, ...], Name] = {("<tool_call>",): "hermes", ("[TOOL_CALLS]",): "mistral", (): "llama3"}
    if rules.enforces or calls.arguments or opener not in names or not (calls.name_key or names[opener] == "mistral"):
        return None
    return ToolUse(format=names[opener], names=rules.names, parallel=rules.most is None)
