"""Stages without a model, on the real host: `python -m tests.support.stand_ins stage ROLE [FLAGS]`.

The thinker repeats the prompt word by word, and each word becomes SAMPLES samples. It stops at a word that is
a path until that file exists, fails at the word "bug", deadlocks at "deadlock", and never ends "spin".
"""

import argparse
import asyncio
import sys
import threading
from pathlib import Path

import numpy as np

from tutti import rpc, tensors
from tutti.flags import add_flags, read_flags
from tutti.pieces import attach_media, media_of
from tutti.settings import StageSettings
from tutti.v1 import code2wav_pb2_grpc, talker_pb2_grpc, thinker_pb2_grpc
from tutti.v1.code2wav_pb2 import VocodeResponse, VocodeStart
from tutti.v1.stage_pb2 import MODALITY_IMAGE, MODALITY_TEXT, StageInfo, StageLoad
from tutti.v1.talker_pb2 import TalkResponse, TalkStart
from tutti.v1.thinker_pb2 import ThinkResponse, ThinkStart
from tutti_runtime.stage.clock import Clock
from tutti_runtime.stage.host import Stage, host
from tutti_runtime.stage.load_meter import meter
from tutti_runtime.stage.watchdog import HangLimits

SAMPLES = 2400
PROGRAM = (sys.executable, "-m", "tests.support.stand_ins")


def deadlock():
    threading.Event().wait()


def spin():
    while True:
        pass


HANGS = {"deadlock": deadlock, "spin": spin}


class StandIn(Stage):
    def prepare(self):
        self._info = StageInfo(role=self.role, model="stand-in", **self.load())

    def load(self):
        return {}

    def current_load(self):
        return StageLoad()

    async def follow(self, requests, context, response, of_frame):
        clock, rows = Clock(), 0
        async for frame in rpc.read_each(requests, "frame"):
            rows += 1
            clock.mark_output()
            await context.write(response(**of_frame(frame)))
        await context.write(response(done=clock.done(rows)))


class Thinker(StandIn, thinker_pb2_grpc.ThinkerServiceServicer):
    role, service_name = "thinker", "tutti.v1.ThinkerService"

    def attach(self, server):
        thinker_pb2_grpc.add_ThinkerServiceServicer_to_server(self, server)

    def load(self):
        return {"inputs": [MODALITY_TEXT, MODALITY_IMAGE]}

    async def Think(self, requests, context):
        async with self.call(context):
            prompt = (await rpc.read_start(requests, ThinkStart)).prompt
            await attach_media(media_of(prompt), rpc.read_each(requests, "media_piece"))
            clock, words = Clock(), prompt.messages[-1].parts[0].text.split()
            await context.write(ThinkResponse(accepted={"prompt_tokens": len(words)}))
            for word in words:
                with meter.working(1):
                    await self.ponder(word, words)
                clock.mark_output()
                await context.write(ThinkResponse(delta={"text": f"{word} "}))
                await context.write(ThinkResponse(frame={"text": word}))
            await context.write(ThinkResponse(done=clock.done(len(words))))

    async def ponder(self, word, words):
        if word == "bug":
            raise ValueError(words)
        if word in HANGS:
            await asyncio.to_thread(HANGS[word])
        await asyncio.sleep(0.02)
        while word.startswith("/") and not Path(word).exists():
            await asyncio.sleep(0.02)


class Talker(StandIn):
    role, service_name = "talker", "tutti.v1.TalkerService"

    def attach(self, server):
        talker_pb2_grpc.add_TalkerServiceServicer_to_server(self, server)

    async def Talk(self, requests, context):
        async with self.call(context):
            await rpc.read_start(requests, TalkStart)
            await context.write(TalkResponse(accepted={}))
            await self.follow(requests, context, TalkResponse, lambda frame: {"frame": frame})


class Code2Wav(StandIn):
    role, service_name = "code2wav", "tutti.v1.Code2WavService"

    def attach(self, server):
        code2wav_pb2_grpc.add_Code2WavServiceServicer_to_server(self, server)

    async def Vocode(self, requests, context):
        async with self.call(context):
            await rpc.read_start(requests, VocodeStart)
            await context.write(VocodeResponse(accepted={"sample_rate": 24_000}))
            sound = {"audio": {"samples": tensors.encode(np.full(SAMPLES, 0.25, np.float32))}}
            await self.follow(requests, context, VocodeResponse, lambda _: sound)


if __name__ == "__main__":
    stages = {stage.role: stage for stage in (Thinker, Talker, Code2Wav)}
    parser = argparse.ArgumentParser()
    parser.add_argument("command", choices=["stage"])
    parser.add_argument("role", choices=stages)
    add_flags(parser, StageSettings)
    parser.add_argument("--impatient", action="store_true")
    args = parser.parse_args()
    if args.impatient:
        StandIn.hang_limits = HangLimits(idle_seconds=1, step_seconds=2, poll_seconds=0.1)
    host(stages[args.role](StageSettings(**read_flags(args, StageSettings))))
