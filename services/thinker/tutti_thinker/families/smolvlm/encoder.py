"""From a picture or a video to embeddings: tiles, the SigLIP tower, the pixel shuffle and the connector."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from tutti.hub import ModelFiles
from tutti.v1.prompt_pb2 import MediaOptions
from tutti_runtime.backends import Backend
from tutti_runtime.checkpoints.reader import Checkpoint
from tutti_runtime.layers.linear import fused_linear
from tutti_runtime.media.cancel import Cancelled
from tutti_thinker.families.smolvlm import plan as planning
from tutti_thinker.families.smolvlm.plan import TileSpec
from tutti_thinker.media.patches import Plan
from tutti_thinker.media.picture import picture_size, read_picture
from tutti_thinker.media.siglip import SiglipTower
from tutti_thinker.media.video.patches import upright_frames
from tutti_thinker.media.video.probe import VideoInfo

# Between batches, other requests get the thread, and a cancelled request stops.
_BATCH_TILES = 2
# A large picture is first reduced by a whole factor, which is fast, to at least this many times its target.
_REDUCING_GAP = 2


class TileEncoder:
    def __init__(
        self, config: dict[str, Any], files: ModelFiles, checkpoint: Checkpoint, backend: Backend
    ) -> None:
        self.spec = spec = TileSpec.read(config, files)
        self._backend = backend
        vision = config["vision_config"]
        self._tower = SiglipTower(vision, checkpoint, "model.vision_model.", backend)
        connector = {"model.connector.modality_projection.proj": config["text_config"]["hidden_size"]}
        self._connector = fused_linear(checkpoint, backend, connector, vision["hidden_size"] * spec.merge**2)
        backend.reserve_for(lambda: self.see(torch.zeros(_BATCH_TILES, 3, spec.side, spec.side)))

    def plan_picture(self, data: bytes, options: MediaOptions, max_tokens: int | None) -> tuple[Plan, str]:
        return planning.plan_picture(picture_size(data), self.spec, options, max_tokens)

    def plan_video(self, info: VideoInfo, options: MediaOptions, max_tokens: int | None) -> tuple[Plan, str]:
        return planning.plan_video(info, self.spec, options, max_tokens)

    def see_picture(self, data: bytes, plan: Plan) -> Iterator[Tensor]:
        return self._see_all(picture_tiles(data, self.spec, plan))

    def see_video(self, data: bytes, info: VideoInfo, plan: Plan, cancelled: Cancelled) -> Iterator[Tensor]:
        return self._see_all(video_tiles(data, info, self.spec, plan, cancelled))

    def see(self, pixels: Tensor) -> Tensor:
        """From [tiles, 3, side, side] to [tokens, 1, hidden]."""
        patches = self._tower(pixels)
        # The pixel shuffle: each square of merge × merge patches is joined, row by row, into one token.
        merge, width = self.spec.merge, patches.shape[-1]
        squares = patches.reshape(-1, merge, self.spec.patches // merge, merge * width).transpose(1, 2)
        return self._connector(squares.reshape(-1, merge * merge * width))[:, None].cpu()

    def _see_all(self, tiles: Iterator[Image.Image]) -> Iterator[Tensor]:
        while batch := list(itertools.islice(tiles, _BATCH_TILES)):
            yield self.see(normalized(batch, self.spec))


def picture_tiles(data: bytes, spec: TileSpec, plan: Plan) -> Iterator[Image.Image]:
    """The tiles row by row, then the whole picture as one tile. Each resize is one of transformers'."""
    rows, columns = spec.tiles_for((plan.height, plan.width))
    least = plan.height * _REDUCING_GAP, plan.width * _REDUCING_GAP
    scaled = _resized(read_picture(data, at_least=least), plan.width, plan.height, _REDUCING_GAP)
    whole = _resized(scaled, columns * spec.side, rows * spec.side)
    if rows * columns > 1:
        for top, left in itertools.product(*(range(0, n * spec.side, spec.side) for n in (rows, columns))):
            yield whole.crop((left, top, left + spec.side, top + spec.side))
    yield _resized(whole, spec.side, spec.side)


def video_tiles(
    data: bytes, info: VideoInfo, spec: TileSpec, plan: Plan, cancelled: Cancelled
) -> Iterator[Image.Image]:
    for pixels in upright_frames(data, info, list(plan.frame_numbers), cancelled):
        yield _resized(Image.fromarray(pixels), spec.side, spec.side, _REDUCING_GAP)


def normalized(tiles: Sequence[Image.Image], spec: TileSpec) -> Tensor:
    """In NumPy, which does not compete for the threads that the model runs on."""
    pixels = np.stack([np.asarray(tile) for tile in tiles]).transpose(0, 3, 1, 2).astype(np.float32, "C")
    mean, std = (np.array(values, np.float32)[:, None, None] for values in (spec.mean, spec.std))
    pixels -= 255 * mean
    pixels /= 255 * std
    return torch.from_numpy(pixels)


def _resized(image: Image.Image, width: int, height: int, reducing_gap: int | None = None) -> Image.Image:
    return image.resize((width, height), Image.Resampling.LANCZOS, reducing_gap=reducing_gap)
