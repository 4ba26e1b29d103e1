"""The step loop: one thread runs the denoising steps, and requests join and leave between steps."""

import threading
from typing import TYPE_CHECKING

from tutti import logs
from tutti.activities import Activity
from tutti.errors import TuttiError, explained
from tutti.v1.stage_pb2 import StageLoad
from tutti_diffusion.engine.picture import Picture
from tutti_diffusion.engine.scheduler import Scheduler
from tutti_diffusion.family import DiffusionFamily
from tutti_runtime.stage.failures import exit_on_crash, run_batch
from tutti_runtime.stage.load_meter import meter
from tutti_runtime.stage.scheduling.priorities import priorities

if TYPE_CHECKING:
    from tutti_runtime.backends import Backend


class StepLoop:
    def __init__(self, family: DiffusionFamily, scheduler: Scheduler, backend: "Backend") -> None:
        self.family = family
        self._scheduler, self._backend = scheduler, backend
        self._changed = threading.Condition()
        self._steps = 0

    def submit(self, pictures: list[Picture]) -> None:
        """To cancel a picture, set its `over`."""
        for picture in pictures:
            picture.rows = self.family.rows(picture.order)
            picture.clock.mark_input()
            picture.clock.set_scheduled(Activity.QUEUE_WAIT)
        with self._changed:
            self._scheduler.add(pictures)
            self._changed.notify()

    def current_load(self) -> StageLoad:
        held = len(self._scheduler.pictures)
        return StageLoad(sequences=held, waiting=max(held - meter.read().running, 0), steps=self._steps)

    @exit_on_crash()
    def run_forever(self) -> None:
        self._backend.enter_thread()
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._scheduler.pictures)
            while self.step():
                pass
            self._backend.release_spare_memory()

    def step(self) -> bool:
        """Returns False if no picture is waiting."""
        priorities.wait_for_turn()
        with self._changed:
            batch = self._scheduler.next_batch()
        if not batch:
            return False
        before = [picture.step for picture in batch]
        with meter.working(len(batch)):
            run_batch(self._backend, batch, self._advance, lambda one, error: one.end(_for_client(error)))
        for picture in batch:
            picture.clock.set_scheduled(None if picture.over else Activity.QUEUE_WAIT)
        taken = [picture.step - step for picture, step in zip(batch, before, strict=True)]
        self._scheduler.count(sum(picture.rows * n for picture, n in zip(batch, taken, strict=True)))
        self._steps += max(taken)
        return True

    def _advance(self, batch: list[Picture]) -> None:
        # When a failed batch is retried, some of its pictures may have ended already.
        if unfinished := [picture for picture in batch if not picture.over]:
            for picture in unfinished:
                picture.clock.mark_work()
                picture.clock.set_scheduled(Activity.WORK)
            self.family.advance(unfinished)


def _for_client(error: Exception) -> TuttiError:
    """Always a new error, because the old one and its causes can hold the step's tensors."""
    if isinstance(error, TuttiError):
        return type(error)(error.message, param=error.param, code=error.code)
    if (known := explained(error)).code == "out_of_memory":
        return TuttiError(
            "There is not enough memory for this picture. Ask for a smaller size, or start the stage with "
            "--image-offload all and --vae-use-tiling.",
            code="out_of_memory",
        )
    logs.bug("", error)
    return known
