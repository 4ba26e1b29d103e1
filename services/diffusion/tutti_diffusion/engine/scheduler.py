"""Which pictures share the next step. It touches no tensor."""

from tutti_diffusion.engine.picture import Picture

# A picture stays out of a batch whose leader is this many times shorter, since it would slow every step.
_MUCH_LONGER = 4


class Scheduler:
    """A picture is due when it would be done if it had the device to itself from its arrival.

    So a short job passes a long one, but no stream of short jobs holds a long one back for ever. Time is
    counted in rows computed.
    """

    def __init__(self, max_pictures: int, max_rows: int) -> None:
        self._max_pictures = max_pictures
        self._max_rows = max_rows
        self._now = 0
        self.pictures: list[Picture] = []

    def add(self, pictures: list[Picture]) -> None:
        """The pictures of one request."""
        due = self._now
        for picture in pictures:
            picture.due = due = due + picture.rows * picture.order.steps
        self.pictures = sorted([*self.pictures, *pictures], key=lambda picture: picture.due)

    def next_batch(self) -> list[Picture]:
        self.pictures = [picture for picture in self.pictures if not picture.over]
        batch, rows = self.pictures[:1], sum(picture.rows for picture in self.pictures[:1])
        for picture in self.pictures[1:]:
            has_room = len(batch) < self._max_pictures and rows + picture.rows <= self._max_rows
            if has_room and _alike(batch[0], picture):
                batch.append(picture)
                rows += picture.rows
        return batch

    def count(self, rows: int) -> None:
        self._now += rows


def _alike(leader: Picture, other: Picture) -> bool:
    return other.size == leader.size and other.order.steps - other.step <= _MUCH_LONGER * leader.order.steps
