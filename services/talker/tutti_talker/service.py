"""The talker's gRPC service."""

import contextlib
from collections.abc import AsyncIterator

import grpc

from tutti import rpc, sampling
from tutti.activities import Activity
from tutti.catalogue import Model
from tutti.errors import InvalidRequestError
from tutti.pieces import split_frame
from tutti.seeds import seed_of
from tutti.v1 import talker_pb2_grpc
from tutti.v1.stage_pb2 import StageInfo, StageLoad
from tutti.v1.talker_pb2 import TalkRequest, TalkResponse, TalkStart
from tutti_runtime.backends import Backend
from tutti_runtime.stage.clock import spending
from tutti_runtime.stage.frames import read_rows
from tutti_runtime.stage.host import Stage
from tutti_runtime.stage.voices import choose_voice
from tutti_talker.family import TalkerFamily


class Talker(Stage, talker_pb2_grpc.TalkerServiceServicer):
    role = "talker"
    service_name = "tutti.v1.TalkerService"
    default_port = 50062
    core_share = 0.25

    def attach(self, server: grpc.aio.Server) -> None:
        talker_pb2_grpc.add_TalkerServiceServicer_to_server(self, server)

    def load(self, family: type[TalkerFamily], model: Model, backend: Backend) -> StageInfo:
        self._family = family(model, backend, self.settings)
        return self._family.info

    def current_load(self) -> StageLoad:
        return self._family.current_load()

    async def Talk(self, requests: AsyncIterator[TalkRequest], context: rpc.Context) -> None:  # type: ignore[override]
        async with self.call(context):
            start = self._checked(await rpc.read_start(requests, TalkStart))
            rows = read_rows(rpc.read_each(requests, "frame"), self.info.takes)
            async with contextlib.aclosing(self._family.talk(start, rows)) as responses:
                async for response in responses:
                    if response.HasField("frame"):
                        for piece in split_frame(response.frame):
                            with spending(Activity.OUTPUT_WAIT):
                                await context.write(TalkResponse(frame=piece))
                    else:
                        await context.write(response)

    def _checked(self, start: TalkStart) -> TalkStart:
        sampling.check(start.sampling)
        start.sampling.seed = seed_of(start.sampling)
        start.voice = choose_voice(start.voice, self.info.voices)
        if start.HasField("speed"):
            self._check_speed(start.speed)
        return start

    def _check_speed(self, speed: float) -> None:
        sampling.check_speed(speed)
        own = self.info.speeds
        if self.info.HasField("speeds") and not own.slowest <= speed <= own.fastest:
            raise InvalidRequestError(
                f"This talker cannot change the speed of its codes to {speed}. Leave speed out, or ask the "
                "gateway for audio, which it stretches.",
                param="speed",
            )
