"""Which pictures share the next step. It touches no tensor."""

from tutti_diffusion.engine.picture import Picture

# A picture does not join a batch whose first picture is this many times shorter: it would slow every step.
_MUCH_LONGER = 4


class Scheduler:
    """Earliest deadline first. A picture's deadline is when it would finish if it ran alone from arrival.

    So a short job overtakes a long one, but short jobs cannot starve a long one. Time is counted in the
    denoiser's tokens.
    """

    def __init__(self, max_pictures: int, max_tokens: int) -> None:
        self._max_pictures = max_pictures
        self._max_tokens = max_tokens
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
        batch, tokens = self.pictures[:1], sum(picture.rows for picture in self.pictures[:1])
        for picture in self.pictures[1:]:
            has_room = len(batch) < self._max_pictures and tokens + picture.rows <= self._max_tokens
            if has_room and _can_share_batch(batch[0], picture):
                batch.append(picture)
                tokens += picture.rows
        return batch

    def count(self, tokens: int) -> None:
        self._now += tokens


def _can_share_batch(first: Picture, other: Picture) -> bool:
    return other.size == first.size and other.order.steps - other.step <= _MUCH_LONGER * first.order.steps
