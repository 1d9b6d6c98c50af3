"""One replica's pages: who holds them, and which prefixes they can serve again."""

import array
import hashlib
from collections.abc import Sequence


def prefix_keys(tokens: Sequence[int], page_size: int) -> list[bytes]:
    """A key for each page of `tokens`, the partial last one too, that names all tokens up to it."""
    digest, keys = hashlib.blake2b(digest_size=16), []
    for start in range(0, len(tokens), page_size):
        digest.update(array.array("i", tokens[start : start + page_size]))
        keys.append(digest.digest())
    return keys


class PagePool:
    """A page that nobody holds keeps its contents and its key until it is needed for another."""

    def __init__(self, pages: int) -> None:
        self._free = dict.fromkeys(range(1, pages + 1))  # ordered: longest unused first
        self._holders = [0] * (pages + 1)
        self._page_of: dict[bytes, int] = {}
        self._keys_of: dict[int, list[bytes]] = {}  # a page that fills up gains a key

    @property
    def free(self) -> int:
        return len(self._free)

    def find(self, keys: Sequence[bytes]) -> list[int]:
        """The pages of the longest known prefix of `keys`."""
        pages = []
        for key in keys:
            if key not in self._page_of:
                break
            pages.append(self._page_of[key])
        return pages

    def unheld(self, pages: Sequence[int]) -> int:
        return sum(page in self._free for page in pages)

    def hold(self, pages: Sequence[int]) -> None:
        for page in pages:
            self._free.pop(page, None)
            self._holders[page] += 1

    def allocate(self, count: int) -> list[int]:
        pages = [page for _, page in zip(range(count), self._free, strict=False)]
        assert len(pages) == count
        for page in pages:
            for key in self._keys_of.pop(page, ()):
                del self._page_of[key]
        self.hold(pages)
        return pages

    def publish(self, keys: Sequence[bytes], pages: Sequence[int]) -> None:
        for key, page in zip(keys, pages, strict=False):
            if key not in self._page_of:
                self._page_of[key] = page
                self._keys_of.setdefault(page, []).append(key)

    def release(self, pages: Sequence[int]) -> None:
        for page in reversed(pages):  # so that a prefix outlives its continuations
            self._holders[page] -= 1
            if not self._holders[page]:
                self._free[page] = None
