"""A real process that does not answer: is it slow, or is it frozen?"""

import asyncio
import signal
import sys

import pytest

from tests.gateway.scripted import QUESTION, gateway
from tests.support.processes import StageProcess
from tutti_gateway.routing import replica

# A thinker that holds the GIL until the file that it is given exists, as a long import does.
SCRIPT = """
import ctypes, sys
from tutti.settings import StageSettings
from tutti.v1 import thinker_pb2_grpc
from tutti.v1.stage_pb2 import StageInfo, StageLoad
from tutti.v1.thinker_pb2 import ThinkResponse
from tutti_runtime.stage.host import Stage, host

class Thinker(Stage, thinker_pb2_grpc.ThinkerServiceServicer):
    role, service_name, load = "thinker", "tutti.v1.ThinkerService", None

    def attach(self, server):
        thinker_pb2_grpc.add_ThinkerServiceServicer_to_server(self, server)

    def prepare(self):
        self._info = StageInfo(role="thinker", model="toy", inputs=["MODALITY_TEXT"])

    def current_load(self):
        return StageLoad()

    async def Think(self, requests, context):
        ctypes.PyDLL(None).system(f"until [ -e {sys.argv[-1]} ]; do sleep 0.05; done".encode())
        yield ThinkResponse(accepted={})
        yield ThinkResponse(done={})

host(Thinker(StageSettings(port=int(sys.argv[-2]))))
"""


@pytest.mark.parametrize("is_stopped", [False, True])
async def test_only_a_stopped_process_is_frozen(monkeypatch, tmp_path, is_stopped):
    monkeypatch.setattr(replica, "_DESCRIBE_SECONDS", 0.5)
    monkeypatch.setattr(replica, "_IDLE_POLL_SECONDS", 0.01)
    monkeypatch.setattr(replica, "_MAX_TIMEOUTS", 10**6)
    release = tmp_path / "release"
    with StageProcess("thinker", release, program=(sys.executable, "-c", SCRIPT)) as stage:
        try:
            async with gateway(thinker=(stage.ready().address,)) as apis:
                await apis.health_is(200)
                asking = asyncio.create_task(apis.chat(QUESTION))
                (thinker,) = apis.gateway.stages.replicas
                while thinker._timeouts < 3 and not asking.done():
                    await asyncio.sleep(0.02)
                assert not asking.done()
                stage.popen.send_signal(signal.SIGSTOP) if is_stopped else release.touch()
                answer = await asking
        finally:
            release.touch()
            stage.popen.send_signal(signal.SIGCONT)
    assert (answer.status_code, "frozen" in answer.text) == ((503, True) if is_stopped else (200, False))
