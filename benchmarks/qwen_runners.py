"""The jobs of benchmarks.qwen. Each stage is timed by its own clock, while the others are idle."""

import time

import grpc
import torch

from tests.support.qwen_media import sound
from tutti.pieces import split_frame
from tutti.v1.code2wav_pb2 import VocodeRequest
from tutti.v1.code2wav_pb2_grpc import Code2WavServiceStub
from tutti.v1.stage_pb2 import MODALITY_AUDIO
from tutti.v1.talker_pb2 import TalkRequest
from tutti.v1.talker_pb2_grpc import TalkerServiceStub
from tutti.v1.tensor_pb2 import Frame
from tutti.v1.thinker_pb2 import ThinkRequest
from tutti.v1.thinker_pb2_grpc import ThinkerServiceStub
from tutti_runtime.stage.frames import to_wire

# Drawn, and not greedy: a random model would soon repeat one token, and so use the same experts each time.
_DRAWN = {"temperature": 1, "top_k": 50, "seed": 0, "ignore_eos": True}
_QUESTION_SECONDS = 3
_TEXT_TOKENS = 16


def _asking(part):
    return {"messages": [{"role": "user", "parts": [part]}]}


def _later_steps_a_second(done):
    return (done.tokens - 1) / (done.total_seconds - done.first_output_seconds)


def talk(address, thought, frames):
    """Codec frames a second, after the first. `thought` is the thinker's frames."""
    start = TalkRequest(start={"sampling": _DRAWN | {"max_tokens": frames}})
    pieces = [TalkRequest(frame=piece) for frame in thought for piece in split_frame(frame)]
    with grpc.insecure_channel(address) as channel:
        *_, last = TalkerServiceStub(channel).Talk(iter([start, *pieces]))
    assert last.done.tokens == frames
    return _later_steps_a_second(last.done)


def vocode(address, spec, frames):
    """Codec frames a second. They come one by one, as from a talker."""
    codes = torch.randint(64, (frames, 1, spec.width), generator=torch.Generator().manual_seed(0))
    each = [Frame(position=n, tensors={spec.name: to_wire(x.int())}) for n, x in enumerate(codes)]
    pieces = [VocodeRequest(frame=piece) for frame in each for piece in split_frame(frame)]
    start = time.perf_counter()
    with grpc.insecure_channel(address) as channel:
        list(Code2WavServiceStub(channel).Vocode(iter([VocodeRequest(start={}), *pieces])))
    return frames / (time.perf_counter() - start)


class Stages:
    def __init__(self, server):
        self._server, self._stages = server, server.stages()

    def converse(self, frames):
        """The gateway's ReplyDone for a spoken question, and a spoken answer of so many codec frames."""
        question = {"modality": MODALITY_AUDIO, "data": sound(seconds=_QUESTION_SECONDS)}
        events = self._server.chat(
            prompt=_asking({"media": question}),
            modalities=[MODALITY_AUDIO],
            sampling=_DRAWN | {"max_tokens": _TEXT_TOKENS},
            speech={"talker_sampling": {"max_tokens": frames, "ignore_eos": True}},
        )
        assert any(map(any, events["audio"])), "The answer is silent."
        return events["done"][0]

    def think(self, tokens):
        """Tokens a second, after the first."""
        events = self._server.chat(prompt=_asking({"text": "Why?"}), sampling=_DRAWN | {"max_tokens": tokens})
        return _later_steps_a_second(events["done"][0].stages[0].done)

    def talk(self, frames):
        """Codec frames a second, after the first."""
        return talk(self._stages["talker"].address, self._thought(), frames)

    def _thought(self):
        """All that the thinker sends a talker. This also puts the system prompt in the prefix caches."""
        talker = self._stages["talker"].info
        start = {
            "prompt": _asking({"text": "Why?"}),
            "sampling": _DRAWN | {"max_tokens": 4},
            "frames": {"tensors": [x.name for x in talker.takes], "lead_token_ids": talker.lead_token_ids},
        }
        with grpc.insecure_channel(self._stages["thinker"].address) as channel:
            responses = ThinkerServiceStub(channel).Think(iter([ThinkRequest(start=start)]))
            return [response.frame for response in responses if response.HasField("frame")]

    def vocode(self, frames):
        """Chunks a second, and codec frames a second."""
        (spec,) = self._stages["code2wav"].info.takes
        before = self._chunks()
        rate = vocode(self._stages["code2wav"].address, spec, frames)
        return (self._chunks() - before) * rate / frames, rate

    def _chunks(self):
        return self._server.loads()["code2wav"].batches
