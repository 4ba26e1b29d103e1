"""Two Piper voices of different languages and sample rates, in one reply."""

import numpy as np

from tests.support.code2wav_calls import vocode
from tests.support.piper import MEDIUM, channel_to, edited_voice, loaded
from tutti.v1.code2wav_pb2_grpc import Code2WavServiceStub
from tutti.v1.talker_pb2 import TalkRequest, TalkStart
from tutti.v1.talker_pb2_grpc import TalkerServiceStub
from tutti.v1.tensor_pb2 import Frame
from tutti_code2wav.service import Code2Wav
from tutti_talker.service import Talker


async def test_a_reply_changes_voice_and_sample_rate_and_can_be_resumed(tmp_path):
    voices = MEDIUM, edited_voice(tmp_path, "olga", espeak={"voice": "ru"}, audio={"sample_rate": 16_000})
    async with channel_to(loaded(Talker, *voices)) as first, channel_to(loaded(Code2Wav, *voices)) as second:
        requests = [
            TalkRequest(start=TalkStart(voice_follows_language=True)),
            TalkRequest(frame=Frame(text="Yes. Да. No.")),
        ]
        frames = [x.frame async for x in TalkerServiceStub(first).Talk(iter(requests)) if x.HasField("frame")]
        whole = await vocode(stub := Code2WavServiceStub(second), frames)
        resume = next(audio.position for audio in whole.audio if audio.sample_rate) + 100
        rest = await vocode(stub, frames, resume=resume)
    assert [frame.voice for frame in frames] == ["", "olga", ""]
    rates = [audio.sample_rate for audio in whole.audio]
    assert (whole.sample_rate, rates[0], set(rates), rates[-1]) == (22_050, 0, {0, 16_000}, 0)
    assert np.array_equal(rest.samples, whole.samples[resume:]) and rest.audio[0].sample_rate == 16_000
