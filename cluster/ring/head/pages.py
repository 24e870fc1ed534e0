"""The page table and prefix cache. Every stage uses these page numbers for its own layers."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Sequence


def page_key(parent: bytes, tokens: Sequence[int]) -> bytes:
    """Names a full page by its tokens and, through its parent's key, all those before them."""
    return hashlib.blake2b(parent + array("I", tokens).tobytes(), digest_size=20).digest()


class PagePool:
    """A page is free, in use, or idle: unused, but kept for its contents until it is needed."""

    def __init__(self, count: int) -> None:
        self.count = count
        self._free = list(reversed(range(count)))  # a stack, so that touched memory is used again first
        self._users: dict[int, int] = {}
        self._idle: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._by_key: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    @property
    def used(self) -> int:
        return len(self._users)

    @property
    def idle(self) -> int:
        return len(self._idle)

    @property
    def available(self) -> int:
        return len(self._free) + len(self._idle)

    def in_use(self, page: int) -> bool:
        return page in self._users

    def take(self) -> int:
        """A page to write. One must be available."""
        if self._free:
            page = self._free.pop()
        else:
            page, _ = self._idle.popitem(last=False)
            del self._by_key[self._key_of.pop(page)]
        self._users[page] = 1
        return page

    def find(self, keys: Sequence[bytes]) -> list[int]:
        """The pages of the longest cached prefix."""
        pages = []
        for key in keys:
            page = self._by_key.get(key)
            if page is None:
                break
            pages.append(page)
        return pages

    def share(self, page: int) -> None:
        self._idle.pop(page, None)
        self._users[page] = self._users.get(page, 0) + 1

    def publish(self, page: int, key: bytes) -> None:
        """The page is full, and is never written again. If another has the same contents, that stays."""
        if key not in self._by_key:
            self._by_key[key], self._key_of[page] = page, key

    def release(self, pages: Sequence[int]) -> None:
        for page in reversed(pages):  # a prefix's end is evicted before its start
            self._users[page] -= 1
            if not self._users[page]:
                del self._users[page]
                if page in self._key_of:
                    self._idle[page] = None
                else:
                    self._free.append(page)
