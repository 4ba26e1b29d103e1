"""What the stage needs of a kind of pipeline."""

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
    # What it multiplies in, if that is not the back end's precision.
    precision = ""

    @abstractmethod
    def __init__(self, model: Model, backend: "Backend", settings: StageSettings) -> None: ...

    @abstractmethod
    def review(self, order: DrawStart) -> list[Notice]:
        """Tells of each part of the order that will have no effect."""

    @abstractmethod
    def rows(self, order: DrawStart) -> int:
        """The cost of one step of one picture."""

    @abstractmethod
    def advance(self, batch: list[Picture]) -> None:
        """Takes each picture on by a step or more, and ends those that are complete.

        If it raises, it must leave the pictures that are not over fit to be advanced again.
        """


def unused(field: str, reason: str) -> Notice:
    return Notice(code="parameter_ignored", message=f"{field} has no effect: {reason}.")


def overflowed() -> TuttiError:
    return TuttiError("The model overflowed. Give the stage --dtype bfloat16 or float32.", code="overflow")


def wants_tiles(picture: Picture, settings: StageSettings) -> bool:
    """Tiles change the pixels a little, so unasked they are kept for sizes above any model's own."""
    return settings.vae_use_tiling or picture.order.width * picture.order.height > 2 << 20
