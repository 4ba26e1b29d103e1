"""The KV cache's block allocator: reference counts, and prefix caching by the hash of each full block."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Iterable

# The rows that pad a batch write here, so no sequence may hold it.
SCRATCH_BLOCK = 0


def block_hash(parent: bytes, keys: list[int]) -> bytes:
    """Identifies a full block by its rows and by all the rows before them."""
    return hashlib.blake2b(parent + array("q", keys).tobytes(), digest_size=16).digest()


def content_key(data: bytes) -> int:
    """The key of a row that is not a token. It is negative, so it can equal no token id."""
    return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest()) // 2 - 2**63


class BlockPool:
    def __init__(self, count: int) -> None:
        self.total = count - 1
        self._ref_counts = [0] * count
        # Blocks are taken from the front. Cached ones wait at the back, the least recently used first.
        self._free: OrderedDict[int, None] = OrderedDict.fromkeys(range(SCRATCH_BLOCK + 1, count))
        self._by_hash: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self._free)

    def find(self, digest: bytes) -> int | None:
        return self._by_hash.get(digest)

    def ref_count(self, block: int) -> int:
        return self._ref_counts[block]

    def take(self) -> int:
        block = next(iter(self._free))
        if (digest := self._hash_of.pop(block, None)) is not None:
            del self._by_hash[digest]
        self.share(block)
        return block

    def share(self, block: int) -> None:
        self._free.pop(block, None)
        self._ref_counts[block] += 1

    def publish(self, block: int, digest: bytes) -> None:
        """Lets later sequences find a block that has been filled."""
        if digest not in self._by_hash:
            self._by_hash[digest] = block
            self._hash_of[block] = digest

    def release(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            self._ref_counts[block] -= 1
            if not self._ref_counts[block]:
                self._free[block] = None
                self._free.move_to_end(block, last=block in self._hash_of)
