"""Cache-aware routing: guesses a replica's cache contents from its prompts. A wrong guess only costs time."""

from collections import OrderedDict
from collections.abc import Sequence
from typing import NamedTuple

from tutti.v1.prompt_pb2 import Part, Prompt

_KEPT_KEYS = 10_000
# Only this many of a prompt's last messages, and of its last files, are considered.
_PROMPT_KEYS = 32
_SAMPLED_ITEMS = 4096


class CacheKeys(NamedTuple):
    # Cache entries that would save this request work, the most valuable first.
    wanted: Sequence[int] = ()
    # Cache entries that it creates.
    created: Sequence[int] = ()


def cache_keys(prompt: Prompt, first: Sequence[int] = ()) -> CacheKeys:
    """After `first`, a prompt gains most from the earlier turns of its conversation, and then from its files.

    The whole prompt is not a wanted key: many clients send the same short question, and that load
    should be spread over the replicas.
    """
    turns: list[int] = []
    files: list[int] = []
    for message in prompt.messages:
        parts = [_fingerprint(part) for part in message.parts]
        files += [key for key, part in zip(parts, message.parts, strict=True) if part.HasField("media")]
        turns.append(hash((*turns[-1:], message.role, *parts)))
    files = files[-_PROMPT_KEYS:]
    return CacheKeys(
        wanted=[*first, *reversed(turns[-_PROMPT_KEYS:-1]), *files], created=[*files, *turns[-1:]]
    )


def _fingerprint(part: Part) -> int:
    """Hashes evenly spaced samples, since hashing a whole video would block the event loop."""
    content = part.text or part.media.url or part.media.data
    return hash((len(content), content[:: len(content) // _SAMPLED_ITEMS + 1]))


class CacheAffinity:
    """The keys that are probably in one replica's caches, with LRU eviction."""

    def __init__(self) -> None:
        self._keys: OrderedDict[int, None] = OrderedDict()

    def add(self, keys: CacheKeys) -> None:
        for key in keys.created:
            self._keys[key] = None
            self._keys.move_to_end(key)
        while len(self._keys) > _KEPT_KEYS:
            self._keys.popitem(last=False)

    def score(self, keys: CacheKeys) -> int:
        """0 if no wanted key is here. Otherwise, higher for a more valuable key."""
        return next((len(keys.wanted) - at for at, key in enumerate(keys.wanted) if key in self._keys), 0)
