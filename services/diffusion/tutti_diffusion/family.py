"""The interface that a kind of pipeline implements for the diffusion stage. `order` is the request."""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING

from tutti.catalogue import Model
from tutti.errors import TuttiError
from tutti.settings import StageSettings
from tutti.v1.diffusion_pb2 import DrawStart
from tutti.v1.stage_pb2 import Notice
from tutti_diffusion.engine.picture import Picture
from tutti_diffusion.request import Capabilities

if TYPE_CHECKING:
    from tutti_runtime.backends import Backend


class DiffusionFamily(ABC):
    abilities: Capabilities
    # The most pictures in one step.
    batch_size = 1
    # Its compute dtype, if that is not the back end's precision.
    precision = ""

    @abstractmethod
    def __init__(self, model: Model, backend: "Backend", settings: StageSettings) -> None: ...

    @abstractmethod
    def review(self, order: DrawStart) -> list[Notice]:
        """A notice for each field of the request that will have no effect."""

    @abstractmethod
    def rows(self, order: DrawStart) -> int:
        """The cost of one step of one picture, in the denoiser's tokens (latent patches)."""

    @abstractmethod
    def advance(self, batch: list[Picture]) -> None:
        """Runs one or more denoising steps for each picture, and ends those that are complete.

        If it raises, it must be possible to advance the unfinished pictures again.
        """


def unused(field: str, reason: str) -> Notice:
    return Notice(code="parameter_ignored", message=f"{field} has no effect: {reason}.")


def overflowed() -> TuttiError:
    return TuttiError("The model overflowed. Give the stage --dtype bfloat16 or float32.", code="overflow")


def wants_tiles(picture: Picture, settings: StageSettings) -> bool:
    """VAE tiling changes the pixels a little, so by default it is only for sizes above any model's own."""
    return settings.vae_use_tiling or picture.order.width * picture.order.height > 2 << 20
