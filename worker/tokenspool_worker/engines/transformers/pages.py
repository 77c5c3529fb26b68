"""The books of the KV cache."""

from collections import OrderedDict
from collections.abc import Reversible


class PagePool:
    """Each page is held by sequences, idle (unheld, but still findable by its digest) or blank."""

    def __init__(self, count: int, page_size: int) -> None:
        self.count = count
        self.page_size = page_size
        self._holders = [0] * count
        # A stack, so that memory that has been touched is used again before any that has not.
        self._blank = list(reversed(range(count)))
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._by_digest: dict[bytes, int] = {}
        self._digests: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self._blank) + len(self._idle)

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)

    def holders(self, page: int) -> int:
        return self._holders[page]

    def take(self) -> int:
        """A page to write to: a blank one, or else the one that has been idle longest."""
        if self._blank:
            page = self._blank.pop()
        else:
            page, _ = self._idle.popitem(last=False)
            del self._by_digest[self._digests.pop(page)]
        self._holders[page] = 1
        return page

    def share(self, digest: bytes) -> int | None:
        page = self._by_digest.get(digest)
        if page is not None:
            self._idle.pop(page, None)
            self._holders[page] += 1
        return page

    def release(self, pages: Reversible[int]) -> None:
        # Last page first: the end of a prefix is useless without its start, so it is evicted first.
        for page in reversed(pages):
            self._holders[page] -= 1
            if self._holders[page]:
                continue
            if page in self._digests:
                self._idle[page] = None
            else:
                self._blank.append(page)

    def publish(self, page: int, digest: bytes) -> None:
        if digest not in self._by_digest:
            self._by_digest[digest] = page
            self._digests[page] = digest

    def withdraw(self, page: int) -> None:
        """Undo `publish` for a held page that was never filled."""
        if page in self._digests:
            del self._by_digest[self._digests.pop(page)]
