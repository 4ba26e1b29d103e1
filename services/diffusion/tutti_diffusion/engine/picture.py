"""One picture in the step loop, and the events that it reports."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from tutti.seeds import nth_seed
from tutti.v1.diffusion_pb2 import DrawStart
from tutti.v1.stage_pb2 import Notice
from tutti_runtime.stage.clock import Clock

if TYPE_CHECKING:
    from tutti.tensors import Array


@dataclass(frozen=True)
class Stepped:
    seconds: float


@dataclass(frozen=True)
class Finished:
    number: int
    # uint8 RGB, [height, width, 3].
    pixels: "Array"


Event = Stepped | Finished | Notice | Exception


@dataclass(eq=False)
class Picture:
    order: DrawStart  # The request.
    number: int
    # Reports an event to the request. It is called on the step loop's thread.
    tell: Callable[[Event], object]
    clock: Clock = field(default_factory=Clock)
    # The cost of one step, in the denoiser's tokens (latent patches).
    rows: int = 1
    step: int = 0
    # The scheduler's priority: lowest first.
    due: int = 0
    # Finished, failed or cancelled.
    over: bool = False
    # Whatever the family keeps between steps.
    state: Any = None
    _step_began: float = 0.0

    @property
    def seed(self) -> int:
        return nth_seed(self.order.seed, self.number)

    @property
    def size(self) -> tuple[int, int]:
        return self.order.width, self.order.height

    def begin_step(self) -> None:
        self._step_began = time.monotonic()

    def end_step(self) -> None:
        self.step += 1
        self.tell(Stepped(time.monotonic() - self._step_began))
        self.begin_step()

    def end(self, event: Finished | Exception) -> None:
        self.over, self.state = True, None
        self.tell(event)
