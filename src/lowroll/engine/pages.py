"""The allocator of the KV cache's pages (vLLM's blocks), and of the rows of recurrent states."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, KeysView
from typing import Generic, TypeVar

Key = TypeVar("Key", bound=Hashable)


class PagePool(Generic[Key]):
    """Reference counts for a number of pages, and the keys of those that hold a cached prefix.

    A page that nobody refers to is free, or evictable if it is cached. An evictable page goes on
    serving its prefix until no free page is left.

    A claim on a cached page says that a later sequence is expected to continue from it. The page
    is evicted like any other, but while there is room it is copied rather than written to.

    Attributes:
        max_evictable: with this many evictable pages, one is evicted even if others are free. On
            the CPU, a page that was never used takes no memory.
    """

    def __init__(self, num_pages: int) -> None:
        self.num_pages = self.max_evictable = num_pages
        self.reset()

    def reset(self) -> None:
        """Free every page and forget every prefix."""
        self._ref_counts = [0] * self.num_pages
        self._claims = [0] * self.num_pages
        self._free = list(reversed(range(self.num_pages)))
        self._evictable: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._key_to_page: dict[Key, int] = {}
        self._page_to_key: dict[int, Key] = {}

    @property
    def num_free(self) -> int:
        """The number of pages that can be allocated: free or evictable."""
        return len(self._free) + len(self._evictable)

    @property
    def cached_keys(self) -> KeysView[Key]:
        """The keys of all cached pages."""
        return self._key_to_page.keys()

    def is_shared(self, page: int) -> bool:
        """Say whether several sequences refer to a page, so that none may write to it."""
        return self._ref_counts[page] > 1

    def allocate(self) -> int:
        """Take a free page, or else evict the least recently used prefix."""
        takes_free = self._free and len(self._evictable) < self.max_evictable
        page = self._free.pop() if takes_free else self._evictable.popitem(last=False)[0]
        self._forget(page)
        self._ref_counts[page] = 1
        return page

    def copy_on_write(self, page: int, copy_contents: Callable[[int, int], None]) -> int:
        """Trade a reference to a page for one that may be written to: a copy, or itself."""
        if not (self.is_shared(page) or (self._claims[page] and self.num_free)):
            self._forget(page)
            return page
        copy = self.allocate()
        copy_contents(page, copy)
        self.release([page])
        return copy

    def share(self, pages: list[int]) -> list[int]:
        """Add a reference to each page, and return them as a new block table."""
        for page in pages:
            self._evictable.pop(page, None)
            self._ref_counts[page] += 1
        return list(pages)

    def release(self, pages: list[int]) -> None:
        """Drop a reference to each page of a block table."""
        # The last pages are to be evicted first, as a prefix is of no use without its start.
        for page in reversed(pages):
            self._ref_counts[page] -= 1
            if self._ref_counts[page] == 0:
                if page in self._page_to_key:
                    self._evictable[page] = None
                else:
                    self._free.append(page)

    def cache_page(self, key: Key, page: int) -> int:
        """Enter a page in the cache, unless another holds that prefix. Return the one that does."""
        if key not in self._key_to_page:
            self._key_to_page[key] = page
            self._page_to_key[page] = key
        return self._key_to_page[key]

    def cached_page(self, key: Key) -> int | None:
        """Look a prefix up, without adding a reference."""
        return self._key_to_page.get(key)

    def claim(self, keys: Iterable[Key], pages: list[int]) -> list[int]:
        """Cache and claim a block table's pages. Trade it for the pages that hold those keys."""
        cached = self.share([self.cache_page(*each) for each in zip(keys, pages, strict=True)])
        for page in cached:
            self._claims[page] += 1
        self.release(pages)
        return cached

    def unclaim(self, keys: Iterable[Key]) -> None:
        """Take a claim off each page that is still cached. One with none left is evicted first."""
        for page in map(self.cached_page, keys):
            if page is not None and self._claims[page]:
                self._claims[page] -= 1
                if not self._claims[page] and page in self._evictable:
                    self._evictable.move_to_end(page, last=False)

    def _forget(self, page: int) -> None:
        """Take a page out of the cache, as it is about to be written to."""
        if page in self._page_to_key:
            del self._key_to_page[self._page_to_key.pop(page)]
            self._claims[page] = 0
