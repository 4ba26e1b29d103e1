"""Pictures, for every door. A bad request fails before the first event, and closing cancels the stage."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, AsyncIterator

from tutti import tensors
from tutti.errors import InvalidRequestError, TuttiError, UnavailableError
from tutti.pieces import join_frames
from tutti.seeds import new_seed
from tutti.v1.diffusion_pb2 import DrawRequest, DrawResponse, DrawStart
from tutti.v1.gateway_pb2 import GatewayServiceDrawRequest, GatewayServiceDrawResponse, PictureFile
from tutti.v1.tensor_pb2 import Frame
from tutti_gateway.media.image_encoder import check_format, picture_file
from tutti_gateway.metrics import Metrics
from tutti_gateway.pipeline.call import Call
from tutti_gateway.pipeline.stage_call import StageCall
from tutti_gateway.pipeline.validation import check_model
from tutti_gateway.routing.stages import Stages

Event = GatewayServiceDrawResponse

# Clients written for OpenAI have these names built in.
_OPENAI_MODELS = ("dall-e-2", "dall-e-3", "gpt-image-1", "gpt-image-1-mini", "gpt-image-1.5")


async def draw(
    stages: Stages, metrics: Metrics, request: GatewayServiceDrawRequest, call: Call
) -> AsyncGenerator[Event, None]:
    if "diffusion" not in stages.roles:
        raise InvalidRequestError(
            "This server cannot draw, since it has no diffusion stage. Start it with --image-model.",
            code="unsupported_modality",
        )
    (replica,) = stages.choose(["diffusion"])
    model = replica.info.model
    check_model(request.model, model, (stages.known("thinker").model, *_OPENAI_MODELS))
    kind, quality = request.format or "png", request.quality if request.HasField("quality") else None
    check_format(kind, quality)
    start = DrawStart(seed=new_seed())
    start.MergeFrom(request.start)
    with contextlib.closing(StageCall(stages, metrics, call, replica, "Draw")) as leg:
        leg.ask([DrawRequest(start=start)])
        steps = 0
        async for response in _each_once(leg):
            if response.HasField("progress"):
                steps = response.progress.steps // (start.count or 1)
                if response.progress.step:
                    metrics.step_seconds.labels("diffusion").observe(response.progress.seconds)
                yield Event(progress=response.progress)
            elif response.HasField("notice"):
                yield Event(notice=response.notice)
            elif response.HasField("frame"):
                frame = response.frame
                pixels, seed = tensors.decode(frame.tensors["pixels"]), (start.seed + frame.position) % 2**64
                facts = {
                    field.name: str(value) for field, value in start.ListFields() if field.name != "count"
                }
                facts |= {"model": model, "seed": str(seed), "steps": str(steps)}
                data = await asyncio.to_thread(picture_file, pixels, kind, quality, facts)
                height, width, _ = pixels.shape
                yield Event(
                    picture=PictureFile(
                        number=frame.position, seed=seed, width=width, height=height, data=data
                    )
                )
        leg.finish(response.done)
    yield Event(done=response.done)


async def _read(leg: StageCall) -> DrawResponse:
    try:
        response: DrawResponse = await leg.read()
    except TuttiError as error:
        # The stage cannot use this status itself: from a stage, it means that the stage is down.
        if error.code == "image_model_unavailable":
            raise UnavailableError(error.message, code=error.code, stage=error.stage) from None
        raise
    return response


async def _each_once(leg: StageCall) -> AsyncIterator[DrawResponse]:
    """Up to `done`, with whole frames. A replica that takes over draws from the start, with the same seed."""
    step, drawn = -1, set()
    parts: list[Frame] = []
    while not (response := await _read(leg)).HasField("done"):
        if response.HasField("frame"):
            parts.append(response.frame)
            if not response.frame.continues:
                frame, parts = await _joined(parts), []
                if frame.position not in drawn:
                    drawn.add(frame.position)
                    yield DrawResponse(frame=frame)
        elif response.HasField("progress"):
            parts = []  # A picture that was cut off.
            if response.progress.step > step:
                step = response.progress.step
                yield response
        else:
            yield response
    yield response


async def _joined(parts: list[Frame]) -> Frame:
    async def each() -> AsyncIterator[Frame]:
        for part in parts:
            yield part

    return await anext(join_frames(each()))
