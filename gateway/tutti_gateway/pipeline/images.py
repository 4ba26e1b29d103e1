"""Runs one image request on the diffusion stage, and encodes its pictures as files."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator

from tutti import tensors
from tutti.seeds import new_seed, nth_seed
from tutti.v1.diffusion_pb2 import DrawRequest, DrawStart
from tutti.v1.gateway_pb2 import GatewayServiceDrawRequest, GatewayServiceDrawResponse, PictureFile
from tutti.v1.tensor_pb2 import Frame
from tutti_gateway.media.image_encoder import check_format, picture_file
from tutti_gateway.metrics import Metrics
from tutti_gateway.pipeline.call import Call
from tutti_gateway.pipeline.stage_call import StageCall
from tutti_gateway.routing.model import Model
from tutti_gateway.routing.stages import Stages

Event = GatewayServiceDrawResponse


async def draw(
    stages: Stages, metrics: Metrics, request: GatewayServiceDrawRequest, call: Call, served: Model
) -> AsyncGenerator[Event, None]:
    (replica,) = served.choose(["diffusion"])
    model = replica.info.model
    kind, quality = request.format or "png", request.quality if request.HasField("quality") else None
    check_format(kind, quality)
    start = DrawStart(seed=new_seed())
    start.MergeFrom(request.start)
    with contextlib.closing(StageCall(stages, metrics, call, replica, "Draw")) as stage:
        stage.send_all([DrawRequest(start=start)])
        steps = 0
        while not (response := await stage.read()).HasField("done"):
            if response.HasField("progress"):
                steps = response.progress.steps // (start.count or 1)
                if response.progress.step:
                    metrics.step_seconds.labels("diffusion").observe(response.progress.seconds)
                yield Event(progress=response.progress)
            elif response.HasField("notice"):
                yield Event(notice=response.notice)
            elif response.HasField("frame"):
                picture = await asyncio.to_thread(_encode, response.frame, start, model, steps, kind, quality)
                yield Event(picture=picture)
        stage.finish(response.done)
    yield Event(done=response.done)


def _encode(
    frame: Frame, start: DrawStart, model: str, steps: int, kind: str, quality: int | None
) -> PictureFile:
    pixels, seed = tensors.decode(frame.tensors["pixels"]), nth_seed(start.seed, frame.position)
    metadata = {field.name: str(value) for field, value in start.ListFields() if field.name != "count"}
    metadata |= {"model": model, "seed": str(seed), "steps": str(steps)}
    height, width, _ = pixels.shape
    data = picture_file(pixels, kind, quality, metadata)
    return PictureFile(number=frame.position, seed=seed, width=width, height=height, data=data)
