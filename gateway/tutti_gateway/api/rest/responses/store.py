"""Recent responses, in this gateway's memory. When it is full, the least recently used are evicted."""

from collections import Counter, OrderedDict
from dataclasses import dataclass

from tutti.errors import quoted
from tutti_gateway.api.rest.responses.items import Item

MAX_BYTES = 256 << 20
MAX_RESPONSES = 10_000
_POINTER_BYTES = 8


@dataclass(frozen=True)
class StoredResponse:
    json: str
    # The whole conversation before it. The items are shared with the earlier responses.
    input: tuple[Item, ...]
    output: tuple[Item, ...]

    @property
    def items(self) -> tuple[Item, ...]:
        return self.input + self.output

    @property
    def own_size(self) -> int:
        return len(self.json) + _POINTER_BYTES * len(self.items)


class ResponseStore:
    """An item counts once, and stays as long as any response's conversation has it."""

    def __init__(self, max_bytes: int = MAX_BYTES, max_responses: int = MAX_RESPONSES) -> None:
        self._max_bytes, self._max_responses = max_bytes, max_responses
        self._responses: OrderedDict[str, StoredResponse] = OrderedDict()
        self._ref_counts: Counter[Item] = Counter()
        self._items: dict[str, Item] = {}
        self.size = 0

    def find(self, response_id: str) -> StoredResponse | None:
        if response_id in self._responses:
            self._responses.move_to_end(response_id)
        return self._responses.get(response_id)

    def find_item(self, item_id: str) -> Item | None:
        return self._items.get(item_id)

    def add(self, response_id: str, response: StoredResponse) -> bool:
        """False if it would not fit even alone."""
        items = set(response.items)
        if response.own_size + sum(item.size for item in items) > self._max_bytes:
            return False
        self._responses[response_id] = response
        self.size += response.own_size + sum(item.size for item in items if item not in self._ref_counts)
        self._ref_counts.update(items)
        self._items |= {item.id: item for item in items if item.has_own_id}
        while self.size > self._max_bytes or len(self._responses) > self._max_responses:
            self.remove(next(iter(self._responses)))
        return True

    def remove(self, response_id: str) -> None:
        response = self._responses.pop(response_id)
        self.size -= response.own_size
        for item in set(response.items):
            self._ref_counts[item] -= 1
            if not self._ref_counts[item]:
                del self._ref_counts[item]
                self.size -= item.size
                if item.has_own_id:
                    del self._items[item.id]


def not_found(missing_id: str) -> str:
    """The rest of a sentence about an id that the store lacks."""
    return (
        f"{quoted(missing_id)} was not found. It was not stored, or was deleted, evicted to make room, "
        "lost in a restart or made by another gateway. Send the whole conversation as `input`."
    )
