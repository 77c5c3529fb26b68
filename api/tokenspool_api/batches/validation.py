"""Checking a whole file before any line of it runs."""

import hashlib
from collections.abc import AsyncIterator

from tokenspool_api.batches.lines import LineTranslator
from tokenspool_api.batches.source import SourceLine
from tokenspool_shared.errors import Refusal
from tokenspool_shared.store.batches.records import BatchError
from tokenspool_shared.store.database import StoreUnavailable
from tokenspool_shared.text_files import UnreadableText

MOST_ERRORS = 100


class Validation:
    def __init__(self, translator: LineTranslator, most_lines: int) -> None:
        self.total = 0
        self.models: set[str] = set()
        self.errors: list[BatchError] = []
        self._translator = translator
        self._most_lines = most_lines
        self._line_by_id: dict[bytes, int] = {}

    async def run(self, lines: AsyncIterator[SourceLine]) -> None:
        try:
            async for line in lines:
                if self.total == self._most_lines:
                    message = f"The file has more than the limit of {self._most_lines} lines. Split it."
                    return self._note("too_many_lines", message, line.number)
                self.total += 1
                await self._check(line)
                if len(self.errors) == MOST_ERRORS:
                    return None
        except UnreadableText as error:
            return self._note("invalid_file", str(error), error.line)
        if not self.total:
            self._note("empty_file", "The file has only blank lines.")
        return None

    async def _check(self, source: SourceLine) -> None:
        try:
            line = self._translator.parse(source.text)
            digest = hashlib.blake2b(line.custom_id.encode(), digest_size=16).digest()
            if (first := self._line_by_id.setdefault(digest, source.number)) != source.number:
                message = f"custom_id {line.custom_id[:100]!r} is also on line {first}. Give each line its own."
                raise Refusal("duplicate_custom_id", message, param="custom_id")
            self.models.add((await self._translator.submission(line)).model)
        except StoreUnavailable:
            raise
        except Refusal as refusal:
            self._note(refusal.problem.code, refusal.problem.message, source.number, refusal.problem.param)

    def _note(self, code: str, message: str, line: int | None = None, param: str | None = None) -> None:
        message = f"Line {line}: {message}" if line else message
        self.errors.append(BatchError(code=code, message=message, param=param, line=line))
