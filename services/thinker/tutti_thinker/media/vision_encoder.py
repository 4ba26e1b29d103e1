"""What a family implements to take pictures and video.

An encoder first plans an item, which is quick and tells its size in tokens. It then encodes the item by that
plan, into embeddings [tokens, depth, hidden] on the host. The media cache keeps them by file and plan.
"""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Protocol

from torch import Tensor

from tutti.v1.prompt_pb2 import MediaOptions
from tutti_runtime.media.cancel import Cancelled
from tutti_thinker.media.patches import Plan

if TYPE_CHECKING:
    from tutti_thinker.media.video.probe import VideoInfo  # A family must load without PyAV.


class VisionEncoderProtocol(Protocol):
    def plan_picture(self, data: bytes, options: MediaOptions, max_tokens: int | None) -> tuple[Plan, str]:
        """The plan, and a notice (or "") if it was reduced. If none fits `max_tokens`, it is the smallest."""

    def see_picture(self, data: bytes, plan: Plan) -> Tensor | Iterator[Tensor]:
        """The embeddings, whole or in pieces. Between two pieces, other requests get the thread."""


class VideoEncoderProtocol(VisionEncoderProtocol, Protocol):
    """The encoder of a family whose timeline has markers for "video"."""

    def plan_video(
        self, info: "VideoInfo", options: MediaOptions, max_tokens: int | None
    ) -> tuple[Plan, str]:
        """As `plan_picture`."""

    def see_video(self, data: bytes, info: "VideoInfo", plan: Plan, cancelled: Cancelled) -> Iterator[Tensor]:
        """The embeddings, in pieces."""
