"""The head's pool of KV pages, and the prefix cache. Every stage uses these page numbers for its own layers."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Iterable, Mapping, Sequence


def page_key(parent: bytes, tokens: Sequence[int]) -> bytes:
    """Names a full page by its tokens and, through its parent's key, all those before them."""
    return hashlib.blake2b(parent + array("I", tokens).tobytes(), digest_size=20).digest()


class PagePool:
    """A page is free, in use, or idle: unused, but kept for its contents until it is needed.

    Recurrent layers' cells are pooled in the same way.
    """

    def __init__(self, count: int) -> None:
        self.count = count
        self._free = list(reversed(range(count)))  # a stack, so that touched memory is used again first
        self._aside = OrderedDict[bytes, int]()  # free too, but some layers still hold these keys in them
        self._users: dict[int, int] = {}
        self._idle: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._by_key: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}
        self.to_store: dict[bytes, int] = {}  # the next frame takes these, before any other can write them

    def __contains__(self, key: bytes) -> bool:
        return key in self._by_key

    @property
    def used(self) -> int:
        return len(self._users)

    @property
    def idle(self) -> int:
        return len(self._idle)

    @property
    def available(self) -> int:
        return len(self._free) + len(self._aside) + len(self._idle)

    def count_in_use(self, pages: Iterable[int]) -> int:
        return len([page for page in pages if page in self._users])

    def set_aside(self, keys: Mapping[int, bytes]) -> None:
        """Keeps free pages for the keys that some layers hold in them, until no other page is free."""
        free = set(self._free)
        self._aside.update(
            (key, page) for page, key in keys.items() if page in free and key not in self._aside
        )
        aside = set(self._aside.values())
        self._free = [page for page in self._free if page not in aside]

    def take_for(self, keys: Sequence[bytes]) -> list[int]:
        """Returns a page to load each key into, which is the one that was set aside for it if there is one."""
        pages = [self._aside.pop(key, None) for key in keys]
        self._users.update((page, 1) for page in pages if page is not None)
        return [self.take() if page is None else page for page in pages]

    def take(self) -> int:
        """Returns a page to write, evicting the least recently used if none is free. One must be available."""
        if self._free:
            page = self._free.pop()
        elif self._aside:
            _, page = self._aside.popitem(last=False)
        else:
            page, _ = self._idle.popitem(last=False)
            del self._by_key[self._key_of.pop(page)]
        self._users[page] = 1
        return page

    def find(self, keys: Iterable[bytes]) -> list[int]:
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
        """Enters a full page in the prefix cache, unless another has its contents. It is never written again."""
        if key not in self._by_key:
            self._by_key[key] = page
            self._key_of[page] = key

    def make_lasting(self, key: bytes) -> None:
        """Has the stages store the page with that key, if it is cached."""
        if key in self._by_key:
            self.to_store[key] = self._by_key[key]

    def evict_first(self, key: bytes) -> None:
        """Makes the page with that key, if it is idle, the next to be evicted."""
        if self._by_key.get(key) in self._idle:
            self._idle.move_to_end(self._by_key[key], last=False)

    def release_all(self) -> None:
        """Frees the pages of a plan that has ended. The prefix cache stays."""
        self._users = dict.fromkeys(self._users, 1)
        self.release(list(self._users))

    def release(self, pages: Sequence[int]) -> None:
        for page in reversed(pages):  # a prefix's end is evicted before its start
            self._users[page] -= 1
            if not self._users[page]:
                del self._users[page]
                if page in self._key_of:
                    self._idle[page] = None
                else:
                    self._free.append(page)
