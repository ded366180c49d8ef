"""The allocator of the KV cache's pages (vLLM's blocks), with the prefix cache."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Callable


def hash_salt(cache_salt: str) -> bytes:
    """Return the hash that stands before a sequence's first page."""
    salt = cache_salt.encode(errors="surrogatepass")
    return hashlib.blake2b(salt, digest_size=16, person=b"salt").digest()


def hash_page(parent_hash: bytes, tokens: list[int]) -> bytes:
    """Hash a full page's tokens and, through the previous page's hash, all that came before."""
    return hashlib.blake2b(parent_hash + array("q", tokens).tobytes(), digest_size=16).digest()


class PagePool:
    """Reference counts for a number of pages, and the hashes of those that hold a cached prefix.

    A page that nobody refers to is free, or evictable if it is cached. An evictable page goes on
    serving its prefix until no free page is left.
    """

    def __init__(self, num_pages: int) -> None:
        self.num_pages = num_pages
        self.reset()

    def reset(self) -> None:
        """Free every page and forget every prefix."""
        self._ref_counts = [0] * self.num_pages
        self._free = list(reversed(range(self.num_pages)))
        self._evictable: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._hash_to_page: dict[bytes, int] = {}
        self._page_to_hash: dict[int, bytes] = {}

    @property
    def num_free(self) -> int:
        """The number of pages that can be allocated: free or evictable."""
        return len(self._free) + len(self._evictable)

    def is_shared(self, page: int) -> bool:
        """Say whether several sequences refer to a page, so that none may write to it."""
        return self._ref_counts[page] > 1

    def allocate(self) -> int:
        """Take a free page, or else evict the least recently used prefix."""
        if self._free:
            page = self._free.pop()
        else:
            page, _ = self._evictable.popitem(last=False)
            del self._hash_to_page[self._page_to_hash.pop(page)]
        self._ref_counts[page] = 1
        return page

    def copy_on_write(self, shared: int, copy_contents: Callable[[int, int], None]) -> int:
        """Trade a reference to a shared page for a copy of one's own."""
        page = self.allocate()
        copy_contents(shared, page)
        self.release([shared])
        return page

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
                if page in self._page_to_hash:
                    self._evictable[page] = None
                else:
                    self._free.append(page)

    def cache_page(self, page_hash: bytes, page: int) -> None:
        """Enter a full page in the prefix cache, unless another already holds that prefix."""
        if page_hash not in self._hash_to_page:
            self._hash_to_page[page_hash] = page
            self._page_to_hash[page] = page_hash

    def cached_page(self, page_hash: bytes) -> int | None:
        """Look a prefix up, without adding a reference."""
        return self._hash_to_page.get(page_hash)
