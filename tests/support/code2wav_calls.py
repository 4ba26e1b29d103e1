"""Calls to a code2wav stage."""

import numpy as np

from tutti import tensors
from tutti.v1.code2wav_pb2 import VocodeRequest, VocodeStart
from tutti.v1.stage_pb2 import Sampling
from tutti.v1.tensor_pb2 import Frame


def frames_named(name, *segments, size=10_000):
    position = 0
    for segment in segments:
        for first in range(0, len(segment), size):
            part = segment[first : first + size]
            last = first + size >= len(segment)
            yield Frame(position=position, tensors={name: tensors.encode(part)}, ends_segment=last)
            position += len(part)


class Sound:
    def __init__(self, responses):
        self.sample_rate = responses[0].accepted.sample_rate
        self.notices = [response.notice for response in responses if response.HasField("notice")]
        self.audio = [response.audio for response in responses if response.HasField("audio")]
        self.chunks = [tensors.decode(audio.samples) for audio in self.audio]
        self.samples = np.concatenate([np.empty(0, "f4"), *self.chunks])
        self.done = responses[-1].done


def open_call(stub, frames, voice="", resume=0, **sampling):
    start = VocodeStart(voice=voice, resume_sample=resume, sampling=Sampling(**sampling))
    return stub.Vocode(iter([VocodeRequest(start=start), *(VocodeRequest(frame=frame) for frame in frames)]))


async def vocode(*arguments, **options):
    return Sound([response async for response in open_call(*arguments, **options)])
