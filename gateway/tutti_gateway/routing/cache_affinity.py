"""A guess at what a replica has in its caches, from the prompts that it was sent. A wrong one costs time."""

from collections import OrderedDict
from collections.abc import Sequence
from typing import NamedTuple

from tutti.v1.prompt_pb2 import Part, Prompt

_KEPT_KEYS = 10_000
# Of a prompt's messages, and of its files, only this many of the last count.
_PROMPT_KEYS = 32
_SAMPLED_ITEMS = 4096


class CacheKeys(NamedTuple):
    # What would save this request work, the most valuable first.
    wanted: Sequence[int] = ()
    # What it leaves behind.
    left: Sequence[int] = ()


def cache_keys(prompt: Prompt) -> CacheKeys:
    """A prompt wants the earlier turns of its conversation, and then its files.

    It does not want itself: many clients send the very same short question, and those should spread.
    """
    turns: list[int] = []
    files: list[int] = []
    for message in prompt.messages:
        parts = [_fingerprint(part) for part in message.parts]
        files += [key for key, part in zip(parts, message.parts, strict=True) if part.HasField("media")]
        turns.append(hash((*turns[-1:], message.role, *parts)))
    files = files[-_PROMPT_KEYS:]
    return CacheKeys(wanted=[*reversed(turns[-_PROMPT_KEYS:-1]), *files], left=[*files, *turns[-1:]])


def _fingerprint(part: Part) -> int:
    """Takes a spread of samples, since hashing a whole film would hold up every other request's tokens."""
    content = part.text or part.media.url or part.media.data
    return hash((len(content), content[:: len(content) // _SAMPLED_ITEMS + 1]))


class CacheAffinity:
    """Forgets the least recently used."""

    def __init__(self) -> None:
        self._keys: OrderedDict[int, None] = OrderedDict()

    def add(self, keys: CacheKeys) -> None:
        for key in keys.left:
            self._keys[key] = None
            self._keys.move_to_end(key)
        while len(self._keys) > _KEPT_KEYS:
            self._keys.popitem(last=False)

    def worth(self, keys: CacheKeys) -> int:
        """0 if it has nothing that is wanted, and the higher the more valuable its best."""
        return next((len(keys.wanted) - at for at, key in enumerate(keys.wanted) if key in self._keys), 0)
