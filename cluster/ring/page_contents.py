"""What a stage's pages hold. It outlives the head's prefix cache, so a new plan loads only the layers that moved."""

import struct

from cluster.kv_store import LayerMask
from engines.batch import PAGE_TOKENS, Batch

_LISTED = struct.Struct("<I20s")  # a page and its key


class PageContents:
    """For each full page of the main pool, its key and the layers that hold it. Only the device's thread uses it."""

    def __init__(self) -> None:
        self._pages: dict[int, tuple[bytes, LayerMask]] = {}

    def layers_with(self, page: int, key: bytes) -> LayerMask:
        held_key, layers = self._pages.get(page, (key, 0))
        return layers if held_key == key else 0

    def note(self, page: int, key: bytes, layers: LayerMask) -> None:
        self._pages.pop(page, None)  # so that the list is in the order of use
        if layers:
            self._pages[page] = (key, layers)

    def forget_written(self, batch: Batch) -> None:
        """Forgets the pages that the batch is about to write."""
        for span in batch.spans:
            for page in span.pages[span.position // PAGE_TOKENS :].tolist():
                self._pages.pop(page, None)

    def keep_only(self, layers: LayerMask) -> None:
        self._pages = {
            page: (key, held & layers) for page, (key, held) in self._pages.items() if held & layers
        }

    def listing(self) -> bytes:
        """Lists the pages and their keys for frame 0, the least recently noted first."""
        return b"".join([_LISTED.pack(page, key) for page, (key, _) in self._pages.items()])


def read_listing(listing: bytes) -> dict[int, bytes]:
    """Returns each page's key. A malformed listing counts as empty, since it only saves time."""
    return {} if len(listing) % _LISTED.size else dict(_LISTED.iter_unpack(listing))
