"""Runs three requests through each kind of step loop. The second request makes its batch fail.

A fault that ends the process is tested by running this as a program: LOOP lost, LOOP crash, or
diffusion load.
"""

import asyncio
import sys
import threading
from unittest import mock

from tutti.catalogue import Model
from tutti.settings import ComputeSettings, StageSettings
from tutti.v1.diffusion_pb2 import DrawStart
from tutti_diffusion.engine.picture import Finished, Picture
from tutti_diffusion.engine.scheduler import Scheduler as PictureScheduler
from tutti_diffusion.request import Capabilities
from tutti_diffusion.service import Diffusion
from tutti_runtime.backends import Backend
from tutti_runtime.engine.loop import StepLoop
from tutti_runtime.engine.scheduler import Scheduler
from tutti_runtime.stage.clock import Clock
from tutti_runtime.stage.scheduling.deadline_worker import DeadlineWorker


class GatedBackend(Backend):
    """Holds the loop's thread until all requests are queued, so that they share a batch."""

    def __init__(self):
        super().__init__("cpu", ComputeSettings())
        self.queued = threading.Event()

    def enter_thread(self):
        self.queued.wait()

    async def outcomes(self, calls):
        tasks = asyncio.gather(*calls, return_exceptions=True)
        await asyncio.sleep(0)
        self.queued.set()
        return ["failed" if isinstance(result, Exception) else "ok" for result in await tasks]


async def engine(backend):
    from tests.support.engines import LocalThinker  # Slow to import, and the other loops do not need it.
    from tests.support.golden import MINIMIND

    async def no_updates():
        return
        yield

    async def reply(token):
        return [x async for x in loop.stream(thinker.reply([token], max_tokens=2), no_updates())]

    thinker = LocalThinker(MINIMIND, backend)
    loop = StepLoop(thinker.engine)
    return await backend.outcomes(map(reply, (5, 999_999, 6)))


async def deadline_worker(backend):
    worker = DeadlineWorker(backend, lambda jobs: ["ab"[job] for job in jobs], batch_size=3)
    return await backend.outcomes(worker.run(job, Clock()) for job in (0, 9, 1))


class Pipeline:
    batch_size, precision, abilities = 3, "", Capabilities(8, 8, 1, range(1, 2))

    def __init__(self, model, backend, settings): ...

    def rows(self, order):
        return 1

    def advance(self, batch):
        for picture in batch:
            assert not picture.over
            picture.end(Finished(picture.number, "ab"[picture.order.seed]))


async def diffusion(backend):
    backend.queued.set()
    stage = Diffusion(StageSettings())
    with (
        mock.patch("tutti_runtime.stage.host.plugins", load=lambda *_: Pipeline),
        mock.patch("tutti_runtime.backends.select_backend", return_value=backend),
    ):
        await asyncio.to_thread(stage.prepare_model, "toy", Model("toy", "Toy", draws=True))
    loop = stage._loop
    home, ends = asyncio.get_running_loop(), [asyncio.Future() for _ in range(3)]

    def picture(seed, end):
        return Picture(
            DrawStart(seed=seed, steps=1), 0, lambda x: home.call_soon_threadsafe(end.set_result, x)
        )

    loop.submit(list(map(picture, (0, 9, 1), ends)))
    return await backend.outcomes(ends)


LOOPS = {"engine": engine, "deadline_worker": deadline_worker, "diffusion": diffusion}
# What each loop calls to choose a batch, which no request can be blamed for.
SCHEDULING = {
    "engine": (Scheduler, "schedule"),
    "deadline_worker": (DeadlineWorker, "_take"),
    "diffusion": (PictureScheduler, "next_batch"),
}

if __name__ == "__main__":
    name, fault = sys.argv[1:]
    if fault == "load":
        Pipeline.__init__ = mock.Mock(side_effect=IndexError)
    if fault in ("lost", "load"):
        patch = mock.patch.object(Backend, "is_lost", return_value=True)
    else:
        patch = mock.patch.object(*SCHEDULING[name], side_effect=ZeroDivisionError)
    with patch:
        asyncio.run(asyncio.wait_for(LOOPS[name](GatedBackend()), 60))
