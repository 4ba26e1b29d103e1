"""A frame's way from one stage to the next, and its acknowledgement's way back, beside a bare gRPC relay.

The thinker and the talker are stand-ins in two processes. Between them is `tutti gateway`, or a third process
that passes the same bytes on without parsing them.
"""

import argparse
import asyncio
import statistics
import sys
import time

import grpc
import httpx
import numpy as np

from benchmarks.report import Table, machine
from tests.gateway.scripted import ACCEPTED, DONE, HOST, SPOKEN, Stage, for_ever, unused_port
from tests.support.processes import Process, ServerProcess
from tutti import rpc, tensors
from tutti.v1.stage_pb2 import Credit
from tutti.v1.talker_pb2 import TalkResponse
from tutti.v1.tensor_pb2 import Frame
from tutti.v1.thinker_pb2 import ThinkRequest, ThinkResponse

FRAMES = 100
# Qwen2.5-Omni-7B's states for a prompt of 230 rows, and for one token, in 16 bits.
WIDTH, ROWS = 3584, (230, 1)
STATES = {"name": "states", "dtype": tensors.wire_type("float16"), "width": WIDTH}
ITSELF = (sys.executable, "-m", "benchmarks.hop")


async def serve_method(port, method, **codec):
    server = grpc.aio.server()
    handlers = {"Pass": grpc.stream_stream_rpc_method_handler(method, **codec)}
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("bare", handlers)])
    server.add_insecure_port(f"{HOST}:{port}")
    await server.start()
    return server


async def run_talker(port, bare_port):
    async def talk(requests, write):
        await write(ACCEPTED["talker"])
        async for _ in requests:
            await write(TalkResponse(credit=Credit(rows=1)))
        await write(TalkResponse(done=DONE))

    async def bare(requests, context):
        async for request in requests:
            if request.HasField("frame"):
                await context.write(ThinkRequest(credit=Credit(rows=1)))

    codec = {
        "request_deserializer": ThinkResponse.FromString,
        "response_serializer": ThinkRequest.SerializeToString,
    }
    async with asyncio.TaskGroup() as group:
        group.create_task((await serve_method(bare_port, bare, **codec)).wait_for_termination())
        stage = Stage("talker", talk, port=port, takes=[STATES])
        await stage.start()


async def run_relay(port, thinker_port, talker_port):
    thinker = grpc.aio.insecure_channel(f"{HOST}:{thinker_port}").stream_stream(
        "/tutti.v1.ThinkerService/Think"
    )
    talker = grpc.aio.insecure_channel(f"{HOST}:{talker_port}").stream_stream("/bare/Pass")

    async def pass_on(source, target):
        async for data in source:
            await target.write(data)
        await target.done_writing()

    async def relay(requests, context):
        first, second = thinker(wait_for_ready=True), talker(wait_for_ready=True)
        await first.write(ThinkRequest(start={}).SerializeToString())
        await asyncio.gather(pass_on(first, second), pass_on(second, first))

    server = await serve_method(port, relay)
    await for_ever(server)


class Thinker(Stage):
    """Sends each frame when the last has been acknowledged, and keeps the median of those times."""

    def __init__(self):
        super().__init__("thinker", self._think, gives=[STATES])
        self.rows, self.seconds = 0, 0.0

    async def _think(self, requests, write):
        states = tensors.encode(np.random.default_rng(0).random((self.rows, WIDTH)).astype(np.float16))
        message, times = ThinkResponse(frame=Frame(tensors={"states": states})), []
        await write(ACCEPTED["thinker"])
        for _ in range(FRAMES):
            start = time.perf_counter()
            await write(message)
            await anext(requests)
            times.append(time.perf_counter() - start)
        self.seconds = statistics.median(times)
        await write(ThinkResponse(done=DONE))


async def compare(rounds):
    thinker, code2wav = Thinker(), Stage("code2wav")
    await thinker.start(), await code2wav.start()
    talker_port, bare_port, relay_port = unused_port(), unused_port(), unused_port()
    stages = (
        "--thinker",
        thinker.address,
        "--talker",
        f"{HOST}:{talker_port}",
        "--code2wav",
        code2wav.address,
    )
    with (
        Process("--talker", talker_port, bare_port, program=ITSELF),
        Process("--relay", relay_port, thinker.port, bare_port, program=ITSELF),
        ServerProcess("gateway", *stages) as gateway,
        grpc.insecure_channel(f"{HOST}:{relay_port}") as relay,
    ):

        def through_gateway(_):
            httpx.post(f"{gateway.url}/v1/chat/completions", json=SPOKEN, timeout=60).raise_for_status()
            return thinker.seconds

        def through_relay(_):
            list(relay.stream_stream("/bare/Pass")(iter(()), wait_for_ready=True, timeout=60))
            return thinker.seconds

        await asyncio.to_thread(gateway.ready)
        table = Table("bare relay")
        for thinker.rows, target in zip(ROWS, (1 / 1.25, None), strict=True):
            name = f"a frame of {thinker.rows * WIDTH * 2 / 1e6:.3g} MB"
            await asyncio.to_thread(
                table.compare, name, through_gateway, through_relay, rounds, target=target
            )
    await thinker.stop(), await code2wav.stop()
    table.finish()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--talker", type=int, nargs=2, help=argparse.SUPPRESS)
    parser.add_argument("--relay", type=int, nargs=3, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.talker or args.relay:
        rpc.run(run_talker(*args.talker) if args.talker else run_relay(*args.relay))
    else:
        print(machine())
        rpc.run(compare(args.rounds))


if __name__ == "__main__":
    main()
