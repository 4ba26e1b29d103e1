"""Calls two stages directly, without a gateway, and modifies the tensors between them.

tutti stage talker & tutti stage code2wav &
python examples/one_stage.py [TALKER CODE2WAV]
"""

import sys
import wave

import grpc
import numpy as np

from tutti import tensors
from tutti.v1.code2wav_pb2 import VocodeRequest
from tutti.v1.code2wav_pb2_grpc import Code2WavServiceStub
from tutti.v1.talker_pb2 import TalkRequest
from tutti.v1.talker_pb2_grpc import TalkerServiceStub
from tutti.v1.tensor_pb2 import Frame

talker, code2wav = sys.argv[1:] or ("127.0.0.1:50062", "127.0.0.1:50063")

with grpc.insecure_channel(talker) as channel:
    requests = [TalkRequest(start={}), TalkRequest(frame=Frame(text="Good morning to you."))]
    frames = [x.frame for x in TalkerServiceStub(channel).Talk(iter(requests)) if x.HasField("frame")]
latent = np.concatenate([tensors.decode(frame.tensors["piper.latent"]) for frame in frames])
print("latent", latent.shape, latent.dtype)

slowed = Frame(tensors={"piper.latent": tensors.encode(latent.repeat(2, axis=0))})
with grpc.insecure_channel(code2wav) as channel:
    accepted, *rest = Code2WavServiceStub(channel).Vocode(
        iter([VocodeRequest(start={}), VocodeRequest(frame=slowed)])
    )
samples = np.concatenate([tensors.decode(x.audio.samples) for x in rest if x.HasField("audio")])
print("samples", samples.shape, samples.dtype)

with wave.open("answer.wav", "wb") as file:
    file.setparams((1, 2, accepted.accepted.sample_rate, 0, "NONE", ""))
    file.writeframes((samples * 32767).astype("<i2").tobytes())
