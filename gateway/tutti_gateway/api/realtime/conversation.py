"""A session's history. Each change is sent to the client as an event."""

from dataclasses import replace

from tutti.errors import TooLargeError, quoted
from tutti_gateway.api.realtime.audio.user_audio import AudioClip
from tutti_gateway.api.realtime.event_sender import EventSender, new_id
from tutti_gateway.api.realtime.items import Item
from tutti_gateway.api.schemas.errors import invalid

MAX_ITEMS = 4096
MAX_BYTES = 256 << 20
# As `previous_item_id`: before every other item.
ROOT = "root"
_NOT_FOUND = "item_not_found"


class Conversation:
    def __init__(self, sender: EventSender) -> None:
        self.id = new_id("conv")
        self.items: list[Item] = []
        self._sender = sender

    @property
    def last_id(self) -> str | None:
        return self.items[-1].id if self.items else None

    def holds(self, item_id: str) -> bool:
        return any(item.id == item_id for item in self.items)

    def holds_clip(self, clip: AudioClip) -> bool:
        return any(part is clip for item in self.items for part in item.content)

    def find(self, item_id: str, param: str = "item_id") -> Item:
        return self.items[self._index(item_id, param)]

    def retrieve(self, item_id: str, event_id: str | None) -> None:
        # Pipecat, which names its event so, stops reading after an error with any code but OpenAI's.
        code = "item_retrieve_invalid_item_id" if event_id == f"rci_{item_id}" else _NOT_FOUND
        index = self._index(item_id, code=code)
        self._sender.send("conversation.item.retrieved", item=self.items[index].json())

    def check(self, item: Item) -> None:
        """Raises if a client's item may not be added."""
        if item.id == ROOT or self.holds(item.id):
            problem = f"{quoted(item.id)} is taken. Give another, or none."
            raise invalid("item.id", problem, "item_create_duplicate_item_id")
        calls = (other.call.id for other in self.items if other.call)
        if item.role == "tool" and item.call and item.call.id not in calls:
            raise invalid("item.call_id", f"{quoted(item.call.id)} names no call in this conversation.")
        self.check_room(item.size())

    def check_room(self, size: int = 0) -> None:
        if len(self.items) >= MAX_ITEMS or size + sum(item.size() for item in self.items) > MAX_BYTES:
            raise TooLargeError(
                f"A conversation holds at most {MAX_ITEMS} items and {MAX_BYTES >> 20} MiB. Delete some.",
                code="conversation_too_large",
            )

    def add(self, item: Item, after: str | None = None) -> None:
        index = 0 if after == ROOT else len(self.items)
        if after and after != ROOT:
            index = self._index(after, "previous_item_id") + 1
        self.items.insert(index, item)
        self._send_item("conversation.item.added", index)

    def finish(self, item: Item) -> None:
        """Replaces an item with its final form."""
        index = self._index(item.id)
        self.items[index] = item
        self._send_item("conversation.item.done", index)

    def delete(self, item_id: str) -> None:
        del self.items[self._index(item_id)]
        self._sender.send("conversation.item.deleted", item_id=item_id)

    def keep_before(self, item_id: str, count: int) -> None:
        """Deletes the items that are more than `count` before this one."""
        for item in self.items[: max(self._index(item_id) - count, 0)]:
            self.delete(item.id)

    def truncate(self, item_id: str, ms: int) -> bool:
        """Whether the listener has missed any of the reply's words."""
        index = self._index(item_id)
        item = self.items[index]
        assert item.playback
        played = item.playback.seconds if ms >= round(item.playback.seconds * 1000) else ms / 1000
        heard = item.playback.words_within(played)
        self.items[index] = replace(item, content=(heard,))
        self._sender.send("conversation.item.truncated", item_id=item_id, content_index=0, audio_end_ms=ms)
        return heard != item.playback.text or not item.playback.is_whole

    def _index(self, item_id: str, param: str = "item_id", code: str = _NOT_FOUND) -> int:
        for index, item in enumerate(self.items):
            if item.id == item_id:
                return index
        raise invalid(param, f"{quoted(item_id)} names no item in this conversation.", code)

    def _send_item(self, kind: str, index: int) -> None:
        previous = self.items[index - 1].id if index else None
        self._sender.send(kind, previous_item_id=previous, item=self.items[index].json())
