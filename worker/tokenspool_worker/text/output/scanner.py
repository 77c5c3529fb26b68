"""Finding strings in text that arrives in pieces."""

from collections.abc import Iterable


class Scanner:
    """Passes text on until one of `targets` appears, holding back only what could still become one.

    The match that ends first wins, and the longest of those, so the result does not depend on how the text was cut.
    """

    def __init__(self, targets: Iterable[str]) -> None:
        self._targets = tuple(target for target in targets if target)
        self._initials = frozenset(target[0] for target in self._targets)
        self.held = ""
        self.found: str | None = None

    def push(self, text: str) -> tuple[str, str | None]:
        """The text that is now known to come before any target and, once one is found, the text after it."""
        if not self.held and self._initials.isdisjoint(text):
            return text, None
        text, self.held = self.held + text, ""
        matches = [(start + len(target), start) for target in self._targets if (start := text.find(target)) >= 0]
        if matches:
            end, start = min(matches)
            self.found = text[start:end]
            return text[:start], text[end:]
        for start, character in enumerate(text):
            if character in self._initials:
                tail = text[start:]
                if any(target.startswith(tail) for target in self._targets):
                    self.held = tail
                    return text[:start], None
        return text, None

    def flush(self) -> str:
        """The held text, once no more can come."""
        held, self.held = self.held, ""
        return held
