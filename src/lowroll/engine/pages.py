"""Who holds which page of the KV cache, and which prefixes the pages can serve again."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Callable


def page_key(previous: bytes, tokens: list[int]) -> bytes:
    """Names a full page by its tokens and, through the previous key, all that came before."""
    return hashlib.blake2b(previous + array("q", tokens).tobytes(), digest_size=16).digest()


class PagePool:
    """Counts references to pages. A released page keeps its prefix until the room is needed."""

    def __init__(self, count: int) -> None:
        self.count = count
        self.clear()

    def clear(self) -> None:
        """Free every page and forget every prefix."""
        self._holders = [0] * self.count
        self._blank = list(reversed(range(self.count)))
        self._idle: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._page_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self._blank) + len(self._idle)

    def is_shared(self, page: int) -> bool:
        return self._holders[page] > 1

    def take(self) -> int:
        if self._blank:
            page = self._blank.pop()
        else:
            page, _ = self._idle.popitem(last=False)
            del self._page_of[self._key_of.pop(page)]
        self._holders[page] = 1
        return page

    def copy(self, shared: int, copy_contents: Callable[[int, int], None]) -> int:
        """Trade a reference to a shared page for a copy of one's own."""
        own = self.take()
        copy_contents(shared, own)
        self.release([shared])
        return own

    def share(self, pages: list[int]) -> list[int]:
        for page in pages:
            self._idle.pop(page, None)
            self._holders[page] += 1
        return list(pages)

    def release(self, pages: list[int]) -> None:
        # Last pages first: they are evicted first, and a prefix is no use without its start.
        for page in reversed(pages):
            self._holders[page] -= 1
            if self._holders[page] == 0:
                if page in self._key_of:
                    self._idle[page] = None
                else:
                    self._blank.append(page)

    def remember(self, key: bytes, page: int) -> None:
        if key not in self._page_of:
            self._page_of[key], self._key_of[page] = page, key

    def find(self, key: bytes) -> int | None:
        return self._page_of.get(key)
