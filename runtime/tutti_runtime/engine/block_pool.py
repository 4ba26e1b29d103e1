"""Who holds which block of the cache, and which full blocks can be found again by their content."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Iterable

# The rows that pad a batch write here, so no sequence may hold it.
SCRATCH_BLOCK = 0


def digest(parent: bytes, keys: list[int]) -> bytes:
    """Names a full block by its rows and by all that came before them."""
    return hashlib.blake2b(parent + array("q", keys).tobytes(), digest_size=16).digest()


def content_key(data: bytes) -> int:
    """The key of a row that is not a token. It is negative, so it can equal no token id."""
    return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest()) // 2 - 2**63


class BlockPool:
    def __init__(self, count: int) -> None:
        self.total = count - 1
        self._holders = [0] * count
        # Blocks are taken from the front. Named ones wait at the back, the least recently used first.
        self._free: OrderedDict[int, None] = OrderedDict.fromkeys(range(SCRATCH_BLOCK + 1, count))
        self._by_name: dict[bytes, int] = {}
        self._name_of: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self._free)

    def find(self, name: bytes) -> int | None:
        return self._by_name.get(name)

    def holders(self, block: int) -> int:
        return self._holders[block]

    def take(self) -> int:
        block = next(iter(self._free))
        if (name := self._name_of.pop(block, None)) is not None:
            del self._by_name[name]
        self.share(block)
        return block

    def share(self, block: int) -> None:
        self._free.pop(block, None)
        self._holders[block] += 1

    def publish(self, block: int, name: bytes) -> None:
        """Lets later sequences find a block that has been filled."""
        if name not in self._by_name:
            self._by_name[name] = block
            self._name_of[block] = name

    def release(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            self._holders[block] -= 1
            if not self._holders[block]:
                self._free[block] = None
                self._free.move_to_end(block, last=block in self._name_of)
