"""Merges a prompt's media into its text: placeholder ids, cache keys and three-axis (M-RoPE) positions.

A layout is computed for each request. Only single media items are cached.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tutti.errors import SetupError
from tutti.v1.stage_pb2 import Notice
from tutti_runtime.backends.base import integers
from tutti_runtime.engine.block_pool import content_key
from tutti_runtime.engine.request import Inputs


class Markers(NamedTuple):
    before: list[int]
    placeholder: int
    after: list[int]


@dataclass(frozen=True)
class Features:
    """An encoder's output for one picture, one recording, or the frames of one video."""

    # Identifies the content, and the options that changed the result.
    key: bytes
    # [tokens, depth, hidden], on the host. Depth 0 is the input; the rest are added after layers (DeepStack).
    embeddings: Tensor
    # (time, height, width) in tokens. Audio has none.
    grid: tuple[int, int, int] | None = None
    # The time between a video's steps, or the duration of audio.
    seconds: float = 0.0
    # Why some of a recording is missing.
    notices: tuple[Notice, ...] = ()
    # The key and the rows of each part that was encoded alone. Clips that begin alike then share a prefix.
    parts: tuple[tuple[bytes, int], ...] = ()

    @property
    def nbytes(self) -> int:
        return self.embeddings.nbytes


@dataclass(frozen=True)
class MediaItem:
    visual: Features | None = None
    audio: Features | None = None
    is_video: bool = False


@dataclass(frozen=True)
class Timeline:
    """A family's rules for the marker tokens and positions of media."""

    # For each of "image", "video" and "audio" that it takes.
    markers: Mapping[str, Markers]
    # How far a second of video moves the time axis. Audio moves it by one for each token.
    # None where positions have one axis, and simply count.
    steps_per_second: float | None = None
    whole_steps: bool = True
    # A video and its audio are interleaved in chunks of this many steps. With 0, token by token.
    turn_steps: int = 0
    # Whether a video's marker and its audio's marker share one position.
    markers_coincide: bool = False


def marker_ids(config: dict[str, Any], *kinds: str) -> dict[str, Markers]:
    def read(name: str) -> int:
        found = config.get(f"{name}_token_id", config.get(f"{name}_token_index"))
        if found is None:
            raise SetupError(f"The model's config.json lacks {name}_token_id. Download it again.")
        return int(found)

    def markers(kind: str) -> Markers:
        prefix = "audio" if kind == "audio" else "vision"
        return Markers([read(f"{prefix}_start")], read(kind), [read(f"{prefix}_end")])

    return {kind: markers(kind) for kind in kinds}


@dataclass
class PromptRows:
    ids: list[int]
    # As `ids`, but media rows have a negative content hash, so the prefix cache tells two pictures apart.
    keys: list[int]
    # [rows, 3], for a model whose positions have three axes.
    positions: Tensor | None = None
    # For each media track: its row indices in the prompt, in ascending order, and its embeddings.
    media: list[tuple[Tensor, Tensor]] = field(default_factory=list)

    def inputs(self, start: int, stop: int, sequence: Sequence[int]) -> Inputs:
        """The inputs for those rows of a sequence that is this prompt followed by token ids."""
        features = self._features(start, stop) if start < len(self.ids) else {}
        return self.text_inputs(start, stop, sequence) | features

    def text_inputs(self, start: int, stop: int, sequence: Sequence[int]) -> Inputs:
        length = len(self.ids)
        inputs = {"ids": integers([*self.ids[start:stop], *sequence[max(start, length) : stop]])}
        if self.positions is not None:
            steps = torch.arange(max(start, length), max(stop, length)) - length + 1
            later = steps + self.positions[-1].max()
            inputs["positions"] = torch.cat([self.positions[start:stop], later[:, None].expand(-1, 3)])
        return inputs

    def is_media(self, start: int, stop: int) -> Tensor:
        flags = [key < 0 for key in self.keys[start:stop]]
        return torch.tensor(flags + [False] * (stop - start - len(flags)))

    def _features(self, start: int, stop: int) -> Inputs:
        cuts = (torch.searchsorted(rows, torch.tensor([start, stop])).tolist() for rows, _ in self.media)
        found = [
            (rows[a:b], values[a:b]) for (rows, values), (a, b) in zip(self.media, cuts, strict=True) if a < b
        ]
        if not found:
            return {}
        depth = max(values.shape[1] for _, values in found)
        dense = found[0][1].new_zeros(stop - start, depth, found[0][1].shape[2])
        for rows, values in found:
            dense[rows - start, : values.shape[1]] = values
        inputs = {"features": dense[:, 0], "is_media": self.is_media(start, stop)}
        return inputs | {"additions": dense[:, 1:]} if depth > 1 else inputs


def lay_out(slots: list[int], items: Sequence[MediaItem], timeline: Timeline | None) -> PromptRows:
    """`slots` are the prompt's ids, with -1 - n where item n goes: once, or once for each time step."""
    if timeline is None:
        return PromptRows(slots, slots)
    builder = _Builder(timeline)
    counts = Counter(slot for slot in slots if slot < 0)
    pieces = [iter(_split(item, counts[-1 - number])) for number, item in enumerate(items)]
    start = 0
    for at in (index for index, slot in enumerate(slots) if slot < 0):
        builder.add_text(slots[start:at])
        builder.add_item(next(pieces[-1 - slots[at]]))
        start = at + 1
    builder.add_text(slots[start:])
    positions = torch.cat(builder.positions) if timeline.steps_per_second else None
    return PromptRows(builder.ids, builder.keys, positions, builder.media)


def _split(item: MediaItem, count: int) -> list[MediaItem]:
    """One item for each time step. The sound follows the last."""
    if count <= 1:
        return [item]
    visual = item.visual
    assert visual and visual.grid and visual.grid[0] == count
    steps = [
        replace(visual, embeddings=x, grid=(1, *visual.grid[1:])) for x in visual.embeddings.chunk(count)
    ]
    return [*(replace(item, visual=step, audio=None) for step in steps[:-1]), replace(item, visual=steps[-1])]


class _Builder:
    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline
        self.ids: list[int] = []
        self.keys: list[int] = []
        self.positions: list[Tensor] = []
        self.media: list[tuple[Tensor, Tensor]] = []

    def add_text(self, ids: list[int], *, coincide: bool = False) -> None:
        self._add(ids, ids, _linear_positions(len(ids)) * (not coincide))

    def add_item(self, item: MediaItem) -> None:
        timeline = self._timeline
        tracks = []
        if item.visual:
            ids = timeline.markers["video" if item.is_video else "image"]
            tracks.append((item.visual, ids, self._grid_positions(item.visual)))
        if audio := item.audio:
            tracks.append((audio, timeline.markers["audio"], _linear_positions(len(audio.embeddings))))
        before = [i for _, ids, _ in tracks for i in ids.before]
        after = [i for _, ids, _ in reversed(tracks) for i in ids.after]
        self.add_text(before, coincide=timeline.markers_coincide)
        self._add_tracks(tracks)
        self.add_text(after, coincide=timeline.markers_coincide)

    def _add_tracks(self, tracks: list[tuple[Features, Markers, Tensor]]) -> None:
        """Merges them by time. On a tie the picture comes first."""
        counts = [len(features.embeddings) for features, _, _ in tracks]
        order = torch.cat([self._chunks(positions[:, 0]) for _, _, positions in tracks]).argsort(stable=True)
        indices = (order.argsort() + len(self.ids)).split(counts)
        self.media += [(rows, track[0].embeddings) for rows, track in zip(indices, tracks, strict=True)]
        ids = torch.tensor([ids.placeholder for _, ids, _ in tracks]).repeat_interleave(torch.tensor(counts))
        keys = _row_keys([features for features, _, _ in tracks])
        self._add(ids[order].tolist(), keys, torch.cat([track[2] for track in tracks])[order])

    def _chunks(self, times: Tensor) -> Tensor:
        if not self._timeline.turn_steps:
            return times
        # As in the authors' code, no chunk is skipped: after a gap, the chunk number rises by one per token.
        index = torch.arange(len(times))
        return (times // self._timeline.turn_steps - index).cummin(dim=0).values + index

    def _grid_positions(self, visual: Features) -> Tensor:
        assert visual.grid is not None
        steps, height, width = (torch.arange(size).float() for size in visual.grid)
        times = steps * visual.seconds * (self._timeline.steps_per_second or 0)
        return torch.cartesian_prod(times.floor() if self._timeline.whole_steps else times, height, width)

    def _add(self, ids: list[int], keys: list[int], positions: Tensor) -> None:
        if ids:
            # Positions continue from the last token, even if an earlier token has a higher position.
            self.positions.append(positions + (self.positions[-1][-1].max() + 1 if self.positions else 0))
            self.ids += ids
            self.keys += keys


def _row_keys(tracks: list[Features]) -> list[int]:
    """One key is enough for all rows of a part, since a block's hash also depends on the blocks before it."""
    whole = b"".join(track.key for track in tracks), sum(len(track.embeddings) for track in tracks)
    parts = (len(tracks) == 1 and tracks[0].parts) or [whole]
    # With its number, a part differs from an equal neighbour. vLLM's items are the runs of equal keys.
    return [x for n, (key, rows) in enumerate(parts) for x in [content_key(key + n.to_bytes(4))] * rows]


def _linear_positions(count: int) -> Tensor:
    return torch.arange(count).float()[:, None].expand(-1, 3)
