"""The diffusion stage's gRPC service. Nothing here imports torch or numpy until the model is needed."""

import asyncio
import contextlib
import functools
import math
import threading
from collections.abc import AsyncGenerator, AsyncIterator
from typing import TYPE_CHECKING

import grpc

from tutti import catalogue, rpc
from tutti.errors import SetupError
from tutti.pieces import split_frame
from tutti.settings import NO_MODEL
from tutti.v1 import diffusion_pb2_grpc
from tutti.v1.diffusion_pb2 import DrawRequest, DrawResponse, DrawStart, Progress
from tutti.v1.stage_pb2 import Notice, StageInfo, StageLoad
from tutti.v1.tensor_pb2 import Frame
from tutti_diffusion.engine.cpu_priority import lower_cpu_priority
from tutti_diffusion.engine.loop import StepLoop
from tutti_diffusion.engine.picture import Event, Finished, Picture, Stepped
from tutti_diffusion.engine.scheduler import Scheduler
from tutti_diffusion.family import DiffusionFamily
from tutti_diffusion.request import check, draw_limits, with_defaults
from tutti_runtime.stage.clock import Clock
from tutti_runtime.stage.host import Stage
from tutti_runtime.stage.watchdog import HangLimits

if TYPE_CHECKING:
    from tutti_runtime.backends import Backend

# No audio playback waits for a picture's step, so it may be this many times larger than a thinker's.
_STEP_SCALE = 16
# Larger steps would be no faster, and would take memory that the weights need.
_MAX_STEP_TOKENS = 32768


class Diffusion(Stage, diffusion_pb2_grpc.DiffusionServiceServicer):
    role = "diffusion"
    service_name = "tutti.v1.DiffusionService"
    default_port = 50064
    core_share = 1.0
    # A generic pipeline makes a whole picture in one step of the loop, which may take hours on a CPU.
    hang_limits = HangLimits(step_seconds=math.inf)
    unavailable_code = "image_model_unavailable"
    memory_remedy = "Add --image-offload all, give the diffusion stage another device"

    def attach(self, server: grpc.aio.Server) -> None:
        diffusion_pb2_grpc.add_DiffusionServiceServicer_to_server(self, server)

    @functools.cached_property
    def _name(self) -> str:
        is_image_model = catalogue.resolve(self.settings.model).draws
        name = self.settings.model if is_image_model else self.settings.image_model
        if name == NO_MODEL:
            raise SetupError("The diffusion stage has no model. Give --image-model one.")
        return name

    def unloaded_info(self) -> StageInfo:
        return StageInfo(model=self._name)

    def prepare(self) -> None:
        # Before torch is imported, so that an unavailable model fails quickly.
        model = catalogue.resolve_pipeline(self._name)
        if self.settings.background:
            # This import holds the GIL, so at a low priority it would hold up health checks for long.
            import torch  # noqa: F401

            lower_cpu_priority()
        self.prepare_model(self._name, model)

    def load(self, family: type[DiffusionFamily], model: catalogue.Model, backend: "Backend") -> StageInfo:
        backend.enter_thread()
        backend.expect_repeated_shapes()
        pipeline = family(model, backend, self.settings)
        scheduler = Scheduler(pipeline.batch_size, min(_STEP_SCALE * backend.step_tokens, _MAX_STEP_TOKENS))
        self._loop = StepLoop(pipeline, scheduler, backend)
        threading.Thread(target=self._loop.run_forever, name="draw", daemon=True).start()
        limits = draw_limits(pipeline.abilities, self.settings.max_image_pixels)
        return StageInfo(max_num_seqs=pipeline.batch_size, dtype=pipeline.precision, draw_limits=limits)

    def current_load(self) -> StageLoad:
        return self._loop.current_load()

    async def Draw(self, requests: AsyncIterator[DrawRequest], context: rpc.Context) -> None:  # type: ignore[override]
        async with self.call(context):
            start = await rpc.read_start(requests, DrawStart)
            check(start)
            await self.wait_until_loaded()
            start = with_defaults(start, self._loop.family.abilities, self.settings.max_image_pixels)
            await rpc.write_all(context, _draw(self._loop, start))


async def _draw(loop: StepLoop, start: DrawStart) -> AsyncGenerator[DrawResponse, None]:
    from tutti import tensors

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
