"""A live turn, sent straight to a server's thinker."""

import grpc

from tutti.v1.thinker_pb2 import HearRequest, LiveSound
from tutti.v1.thinker_pb2_grpc import ThinkerServiceStub


def hear_live(server, pcm, is_busy=False, **start):
    """The partial transcripts. The thinker has done all its work on the turn when this returns."""
    sounds = (LiveSound(pcm=pcm[at : at + 480_001], is_busy=is_busy) for at in range(0, len(pcm), 480_001))
    requests = [HearRequest(live=start), *(HearRequest(sound=sound) for sound in sounds)]
    with grpc.insecure_channel(server.stages()["thinker"].address) as channel:
        *partials, last = ThinkerServiceStub(channel).Hear(iter(requests), timeout=300)
    assert last.HasField("done")
    return [response.partial for response in partials]
