"""The memory and the open files of a real gateway process, in front of a scripted thinker."""

import asyncio
import collections
import contextlib
import json
import sys
from pathlib import Path

import grpc
import httpx
import pytest

from tests.gateway.scripted import DONE, HOST, QUESTION, Stage, for_ever, think, until
from tests.support.processes import ServerProcess
from tutti.errors import InvalidRequestError
from tutti.v1.gateway_pb2 import TranscribeRequest
from tutti.v1.gateway_pb2_grpc import GatewayServiceStub
from tutti.v1.prompt_pb2 import Media, Recording, TranscriptDone
from tutti.v1.stage_pb2 import MODALITY_AUDIO, MODALITY_TEXT
from tutti.v1.thinker_pb2 import HearResponse
from tutti_gateway.security.listener import raise_file_limit

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

MIB = 1 << 20
PIECE = b"A" * MIB
JSON = (
    '{"messages": [{"role": "user", "content": [{"type": "text", "text": "🙂"}, '.encode()
    + b'{"type": "audio_url", "audio_url": {"url": "data:audio/wav;base64,',
    b'"}}]}]}',
)
FORM = (b'--b\r\nContent-Disposition: form-data; name="file"; filename="a"\r\n\r\n', b"\r\n--b--\r\n")


@contextlib.asynccontextmanager
async def real_gateway(script, *flags, prelude="pass"):
    thinker = Stage("thinker", script, inputs=[MODALITY_TEXT, MODALITY_AUDIO])
    await thinker.start()
    program = (sys.executable, "-c", f"import gc, resource, tutti.cli; {prelude}; tutti.cli.main()")
    server = ServerProcess("gateway", "--thinker", thinker.address, *flags, program=program)
    try:
        server.thinker = thinker
        yield await asyncio.to_thread(server.ready)
    finally:
        await thinker.stop()
        await asyncio.to_thread(server.__exit__)


def memory(server, name):
    status = Path(f"/proc/{server.popen.pid}/status").read_text()
    return int(status.partition(f"{name}:")[2].split()[0]) / 1024


async def upload(server, api, mib, stalls):
    """Returns whether it succeeded. With `stalls`, it never sends its last bytes."""

    async def stream(first, piece, last):
        for message in (first, *[piece] * (mib - 1)):
            yield message
        if stalls:
            stalls.append(api)
            await for_ever()
        yield last

    if api == "grpc":
        piece = TranscribeRequest(media_piece=PIECE)
        start = TranscribeRequest(start=Recording(media=Media(size=mib * MIB)))
        async with grpc.aio.insecure_channel(server.grpc_address) as channel:
            call = GatewayServiceStub(channel).Transcribe(stream(start, piece, piece))
            with contextlib.suppress(grpc.aio.AioRpcError):
                await call.read()
            return await call.code() == grpc.StatusCode.OK
    path, (head, tail) = ("chat/completions", JSON) if api == "json" else ("audio/transcriptions", FORM)
    headers = {"content-type": "multipart/form-data; boundary=b"} if api == "form" else {}
    async with httpx.AsyncClient(timeout=None, verify=False, trust_env=False, headers=headers) as http:
        return (
            await http.post(f"{server.url}/v1/{path}", content=stream(head, PIECE, PIECE + tail))
        ).is_success


@pytest.mark.parametrize(("count", "mib"), [(1, 48), pytest.param(4, 253, marks=pytest.mark.slow)])
async def test_bodies_take_at_most_twice_their_size_and_give_it_back(count, mib):
    async def script(requests, write):
        is_recording = isinstance(server.thinker.starts[-1], Recording)
        arrived.append(sum([len(request.media_piece) async for request in requests]))
        await until(lambda: len(arrived) == count)
        if ending == "error":
            raise InvalidRequestError("Not a sound.")
        if ending == "disconnect":
            await for_ever()
        await (
            write(HearResponse(done=TranscriptDone(stage=DONE))) if is_recording else think(requests, write)
        )

    # Without the garbage collector, whatever a cycle holds stays for good.
    async with real_gateway(script, prelude="gc.disable()") as server:
        idle = memory(server, "VmRSS")
        for api in ("json", "form", "grpc"):
            for ending in ("success", "error", "disconnect", "half sent"):
                arrived, stalled = [], [None] if ending == "half sent" else None
                uploads = asyncio.gather(*(upload(server, api, mib, stalled) for _ in range(count)))
                if ending in ("success", "error"):
                    assert await uploads == [ending == "success"] * count
                else:
                    await until(lambda: len(stalled[1:] if stalled else arrived) == count)  # noqa: B023
                    uploads.cancel()
                    await asyncio.gather(uploads, return_exceptions=True)
                assert stalled or arrived == [mib * MIB * (3 if api == "json" else 4) // 4] * count
                with contextlib.suppress(TimeoutError):
                    await until(lambda: memory(server, "VmRSS") < idle + 24)
                held, peak = (memory(server, name) - idle for name in ("VmRSS", "VmHWM"))
                print(f"{api}, {ending}: {peak:.0f} MiB at the most so far, {held:.0f} MiB afterwards")
                assert held < 24 and peak < 2 * count * mib + 16, (api, ending)


@pytest.mark.parametrize(
    ("soft", "hard"), [(256, 256), (256, 1024), pytest.param(1024, 1024, marks=pytest.mark.slow)]
)
async def test_more_connections_than_open_files_get_429_and_health_answers(soft, hard):
    raise_file_limit()
    count, body, opened = round(soft * 1.2), json.dumps(QUESTION).encode(), asyncio.Event()

    async def script(requests, write):
        await opened.wait()
        await think(requests, write)

    async def ask(reader, writer):
        with contextlib.closing(writer):
            head = (
                f"POST /v1/chat/completions HTTP/1.1\r\nHost: {HOST}\r\nContent-Length: {len(body)}\r\n\r\n"
            )
            writer.write(head.encode() + body)
            statuses[(await reader.readline())[9:12]] += 1

    statuses = collections.Counter()
    prelude = f"resource.setrlimit(resource.RLIMIT_NOFILE, ({soft}, {hard}))"
    async with real_gateway(script, prelude=prelude) as server:
        connections = [await asyncio.open_connection(HOST, httpx.URL(server.url).port) for _ in range(count)]
        asking = asyncio.gather(*(ask(*connection) for connection in connections))
        await until(lambda: statuses.total() >= count - soft if soft == hard else server.thinker.open_calls)
        assert (await asyncio.to_thread(server.health)).status_code == 200
        opened.set()
        await asking
    assert set(statuses) == ({b"200", b"429"} if soft == hard else {b"200"}), statuses
    assert statuses[b"200"] > soft / 2
