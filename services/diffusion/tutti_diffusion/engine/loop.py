"""The step loop: one thread that draws, while requests come and go between its steps."""

import threading

from tutti import logs
from tutti.errors import TuttiError, explained
from tutti.v1.stage_pb2 import StageLoad
from tutti_diffusion.engine.picture import Picture
from tutti_diffusion.engine.scheduler import Scheduler
from tutti_diffusion.family import DiffusionFamily
from tutti_runtime.stage.load_meter import meter


class StepLoop:
    def __init__(self, family: DiffusionFamily, scheduler: Scheduler) -> None:
        self.family = family
        self._scheduler = scheduler
        self._changed = threading.Condition()
        self._steps = 0

    def submit(self, pictures: list[Picture]) -> None:
        """To cancel a picture, set its `over`."""
        for picture in pictures:
            picture.rows = self.family.rows(picture.order)
            picture.clock.mark_input()
        with self._changed:
            self._scheduler.add(pictures)
            self._changed.notify()

    def current_load(self) -> StageLoad:
        held = len(self._scheduler.pictures)
        return StageLoad(sequences=held, waiting=max(held - meter.read().running, 0), steps=self._steps)

    def wait(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._scheduler.pictures)

    def step(self) -> bool:
        """False if there was nothing to draw."""
        with self._changed:
            batch = self._scheduler.next_batch()
        if not batch:
            return False
        before = [picture.step for picture in batch]
        with meter.working(len(batch)):
            self._advance(batch)
        taken = [picture.step - step for picture, step in zip(batch, before, strict=True)]
        self._scheduler.count(sum(picture.rows * n for picture, n in zip(batch, taken, strict=True)))
        self._steps += max(taken)
        return True

    def _advance(self, batch: list[Picture]) -> None:
        for picture in batch:
            picture.clock.mark_work()
        try:
            return self.family.advance(batch)
        except Exception as error:
            if len(batch) == 1:
                return batch[0].end(_explained(error))
        # Run alone, only the picture at fault fails, and a batch that was too large for memory gets through.
        for picture in batch:
            if not picture.over:
                self._advance([picture])
        return None


def _explained(error: Exception) -> TuttiError:
    """Always a new error, since the traceback of the old one holds the step's tensors."""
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
