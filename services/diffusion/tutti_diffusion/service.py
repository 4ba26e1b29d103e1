"""The diffusion stage's gRPC service. Nothing here imports torch until the model is needed."""

import asyncio
import contextlib
import functools
import logging
import math
import threading
from collections.abc import AsyncGenerator, AsyncIterator
from concurrent.futures import Future
from typing import TYPE_CHECKING

import grpc

from tutti import __version__, catalogue, rpc, tensors
from tutti.errors import SetupError, TuttiError, explained
from tutti.pieces import split_frame
from tutti.settings import NO_MODEL, StageSettings
from tutti.v1 import diffusion_pb2_grpc
from tutti.v1.diffusion_pb2 import DrawRequest, DrawResponse, DrawStart, Progress
from tutti.v1.stage_pb2 import Notice, StageInfo, StageLoad
from tutti.v1.tensor_pb2 import Frame
from tutti_diffusion.engine.cpu_priority import lower_cpu_priority
from tutti_diffusion.engine.loop import StepLoop
from tutti_diffusion.engine.picture import Event, Finished, Picture, Stepped
from tutti_diffusion.engine.scheduler import Scheduler
from tutti_diffusion.family import DiffusionFamily
from tutti_diffusion.request import check, with_defaults
from tutti_runtime.stage.clock import Clock
from tutti_runtime.stage.failures import exit_if_lost
from tutti_runtime.stage.host import Stage
from tutti_runtime.stage.watchdog import HangLimits

if TYPE_CHECKING:
    from tutti_runtime.backends import Backend

logger = logging.getLogger(__name__)

# No audio playback waits for a picture's step, so it may be this many times larger than a thinker's.
_STEP_SCALE = 16


class Diffusion(Stage, diffusion_pb2_grpc.DiffusionServiceServicer):
    role = "diffusion"
    service_name = "tutti.v1.DiffusionService"
    default_port = 50064
    core_share = 1.0
    # A generic pipeline makes a whole picture in one step of the loop, which may take hours on a CPU.
    hang_limits = HangLimits(step_seconds=math.inf)

    def __init__(self, settings: StageSettings) -> None:
        super().__init__(settings)
        self._loop: StepLoop | None = None
        self._loading: Future[StepLoop] | None = None

    def attach(self, server: grpc.aio.Server) -> None:
        diffusion_pb2_grpc.add_DiffusionServiceServicer_to_server(self, server)

    def prepare(self) -> None:
        is_image_model = catalogue.resolve(self.settings.model).draws
        self._name = self.settings.model if is_image_model else self.settings.image_model
        if self._name == NO_MODEL:
            raise SetupError("The diffusion stage has no model. Give --image-model one.")
        if self.settings.background:
            self._info = StageInfo(role=self.role, model=self._name, version=__version__)
        else:
            self._started().result()

    def load(self, family: type[DiffusionFamily], model: catalogue.Model, backend: "Backend") -> StageInfo:
        backend.enter_thread()
        try:
            pipeline = family(model, backend, self.settings)
        except Exception:
            exit_if_lost(backend)  # Otherwise the stage would stay healthy, and every later load would fail.
            raise
        scheduler = Scheduler(pipeline.batch_size, _STEP_SCALE * backend.step_tokens)
        self._loop = StepLoop(pipeline, scheduler, backend)
        return StageInfo(max_num_seqs=pipeline.batch_size, dtype=pipeline.precision)

    def current_load(self) -> StageLoad:
        return self._loop.current_load() if self._loop else StageLoad()

    async def Draw(self, requests: AsyncIterator[DrawRequest], context: rpc.Context) -> None:  # type: ignore[override]
        async with self.call(context):
            start = await rpc.read_start(requests, DrawStart)
            check(start)
            loop = await asyncio.wrap_future(self._started())
            start = with_defaults(start, loop.family.abilities, self.settings.max_image_pixels)
            await rpc.write_all(context, _draw(loop, start))

    def _started(self) -> Future[StepLoop]:
        """Requests share one load. After a load that failed, the next request tries again."""
        if self._loading is None or (self._loading.done() and self._loading.exception()):
            self._loading = Future()
            self._loading.set_running_or_notify_cancel()  # A request that leaves must not cancel it.
            threading.Thread(target=self._run, args=(self._loading,), name="draw", daemon=True).start()
        return self._loading

    def _run(self, loading: Future[StepLoop]) -> None:
        try:
            self._load()
        except Exception as error:
            loading.set_exception(self._load_failure(error))
            return
        assert self._loop is not None
        loading.set_result(self._loop)
        self._loop.run_forever()

    def _load(self) -> None:
        # Before torch is imported, so that an unavailable model fails quickly.
        model = catalogue.resolve_pipeline(self._name)
        logger.info("loading %s", self._name)
        if self.settings.background:
            # This import holds the GIL, so at a low priority the stage would seem frozen.
            import torch  # noqa: F401

            lower_cpu_priority()
        self.prepare_model(self._name, model)

    def _load_failure(self, error: Exception) -> SetupError:
        if isinstance(error, TuttiError):
            message = error.message
        elif explained(error).code == "out_of_memory":
            message = (
                f"There is not enough memory to load {self._name}. Add --image-offload all, give the "
                "diffusion stage another device, or lower the other stages' --gpu-memory-utilization."
            )
        else:
            logger.error("the model did not load", exc_info=error)
            message = f"The model {self._name} did not load ({type(error).__name__}: {str(error)[:200]})."
        return SetupError(message, code="image_model_unavailable")


async def _draw(loop: StepLoop, start: DrawStart) -> AsyncGenerator[DrawResponse, None]:
    events: asyncio.Queue[Event] = asyncio.Queue()
    report = functools.partial(_report, asyncio.get_running_loop(), events)
    clock, step, steps = Clock(), 0, start.steps * start.count
    pictures = [Picture(start, number, report, clock) for number in range(start.count)]
    try:
        loop.submit(pictures)
        yield DrawResponse(progress=Progress(steps=steps))
        for notice in loop.family.review(start):
            yield DrawResponse(notice=notice)
        remaining = len(pictures)
        while remaining:
            match await events.get():
                case Stepped(seconds):
                    step += 1
                    yield DrawResponse(progress=Progress(step=step, steps=steps, seconds=seconds))
                case Finished(number, pixels):
                    remaining -= 1
                    clock.mark_output()
                    frame = Frame(position=number, tensors={"pixels": tensors.encode(pixels)})
                    for piece in split_frame(frame):
                        yield DrawResponse(frame=piece)
                case Notice() as notice:
                    yield DrawResponse(notice=notice)
                case Exception() as error:
                    raise error
        yield DrawResponse(done=clock.done(step))
    finally:
        for picture in pictures:
            picture.over = True


def _report(event_loop: asyncio.AbstractEventLoop, events: asyncio.Queue[Event], event: Event) -> None:
    with contextlib.suppress(RuntimeError):  # The server has stopped.
        event_loop.call_soon_threadsafe(events.put_nowait, event)
