"""Splitting a model's thinking from its answer."""

from typing import Literal

from tokenspool_worker.text.output.scanner import Scanner
from tokenspool_worker.text.output.transcript import TextBuffer

THINK_OPEN = "<think>"
THINK_CLOSE = "</think>"
# "possible": the model may open its answer with thinking. "open": the prompt has opened it already.
Thinking = Literal["possible", "open"]

_MOST_LEADING_SPACE = 16


class ReasoningSplitter:
    """Only thinking that opens the answer counts. The white space that pads it belongs to neither part."""

    def __init__(self, thinking: Thinking, reasoning: TextBuffer) -> None:
        self._reasoning = reasoning
        self._state: Literal["start", "thinking", "closed", "answer"] = "start"
        self._opened = thinking == "open"
        self._close = Scanner([THINK_CLOSE])
        self._start = ""
        self._has_thought = False
        self._padding: list[str] = []

    @property
    def thinking(self) -> bool:
        return self._state == "thinking" or (self._opened and self._state == "start")

    def push(self, text: str) -> str:
        """Keep what is reasoning, and give back what is answer."""
        if self._state == "start":
            text = self._begin(text)
        if self._state == "thinking":
            thought, after = self._close.push(text)
            self._think(thought)
            if after is None:
                return ""
            self._state, text = "closed", after
        if self._state == "closed":
            text = text.lstrip()
            if text:
                self._state = "answer"
        return text

    def flush(self) -> str:
        held, self._start = self._start, ""
        if self._opened:
            self._think(held)
            held = ""
        self._think(self._close.flush())
        return held

    def _begin(self, text: str) -> str:
        text, self._start = self._start + text, ""
        visible = text.lstrip()
        if len(text) - len(visible) <= _MOST_LEADING_SPACE:
            if visible.startswith(THINK_OPEN):
                self._state = "thinking"
                return visible.removeprefix(THINK_OPEN)
            if THINK_OPEN.startswith(visible):
                self._start = text
                return ""
        self._state = "thinking" if self._opened else "answer"
        return text

    def _think(self, text: str) -> None:
        if not self._has_thought:
            text = text.lstrip()
        if visible := text.rstrip():
            self._reasoning.add("".join(self._padding) + visible)
            self._padding.clear()
            self._has_thought = True
        self._padding.append(text[len(visible) :])
