import asyncio
import itertools

import grpc
import numpy as np
import pytest

from tests.support.piper import MEDIUM, channel_to, edited_voice, loaded, trio
from tutti import tensors
from tutti.errors import SetupError
from tutti.pieces import join_frames
from tutti.v1.stage_pb2 import FINISH_REASON_LENGTH, FINISH_REASON_STOP, Sampling
from tutti.v1.talker_pb2 import TalkRequest, TalkResume, TalkStart
from tutti.v1.talker_pb2_grpc import TalkerServiceStub
from tutti.v1.tensor_pb2 import Frame
from tutti_runtime.families.piper.voice import find_voices
from tutti_talker.families.piper import phonemes
from tutti_talker.service import Talker

TEXT = "Yes, it is. Go on"


@pytest.fixture(scope="module")
def stage(tmp_path_factory):
    return loaded(Talker, trio(tmp_path_factory.mktemp("voices")))


@pytest.fixture
async def stub(stage):
    async with channel_to(stage) as channel:
        yield TalkerServiceStub(channel)


class Reply:
    def __init__(self, responses, frames):
        self.kinds = [response.WhichOneof("kind") for response in responses]
        self.notices = [response.notice for response in responses if response.HasField("notice")]
        self.done = responses[-1].done
        self.words = [word for response in responses for word in response.words.words]
        self.frames = frames
        self.latents = [tensors.decode(frame.tensors["piper.latent"]) for frame in frames]
        self.latent = np.concatenate([np.empty((0, 192), "f4"), *self.latents])


async def talk(stub, parts=(TEXT,), voice="", speed=None, resume=0, seed=1, words=False, **sampling):
    start = TalkStart(
        voice=voice, speed=speed, resume=TalkResume(position=resume), sampling=Sampling(seed=seed, **sampling)
    )
    start.include_words = words
    frames = [Frame(position=len("".join(parts[:at])), text=part) for at, part in enumerate(parts)]
    call = stub.Talk(iter([TalkRequest(start=start), *(TalkRequest(frame=frame) for frame in frames)]))
    responses = [response async for response in call]

    async def pieces():
        for response in responses:
            if response.HasField("frame"):
                yield response.frame

    return Reply(responses, [frame async for frame in join_frames(pieces())])


async def test_each_phrase_is_one_frame(stub):
    reply = await talk(stub)
    assert reply.kinds == ["accepted", "frame", "frame", "frame", "done"]
    assert all(frame.ends_segment for frame in reply.frames)
    ends = np.cumsum([len(latent) for latent in reply.latents])
    assert [frame.position for frame in reply.frames] == [0, *ends[:-1]]
    assert (reply.done.tokens, reply.done.finish_reason) == (ends[-1], FINISH_REASON_STOP)


async def test_the_seed_alone_decides_the_bytes(stub):
    whole, split, other = await asyncio.gather(talk(stub), talk(stub, list(TEXT)), talk(stub, seed=2))
    assert whole.frames == split.frames != other.frames


async def test_a_repeated_phrase_gets_fresh_noise_unless_there_is_none(stub):
    for sampling, same in [({}, False), ({"temperature": 0}, True), ({"top_p": 0}, True)]:
        first, second = (await talk(stub, ["Go. Go."], **sampling)).latents
        assert np.array_equal(first, second) == same


async def test_speed_scales_the_length(stub):
    usual = len((await talk(stub)).latent)
    for speed in (0.5, 4):
        assert len((await talk(stub, speed=speed)).latent) == pytest.approx(usual / speed, abs=3)


async def test_max_tokens_caps_the_latent_frames(stub):
    whole = await talk(stub)
    for limit in (1, len(whole.latents[0]), len(whole.latents[0]) + 5, len(whole.latent)):
        reply = await talk(stub, max_tokens=limit)
        assert np.array_equal(reply.latent, whole.latent[:limit])
        assert reply.done.tokens == limit
        assert (reply.done.finish_reason == FINISH_REASON_LENGTH) == (limit < len(whole.latent))


async def test_resuming_gives_the_rest(stub):
    whole = await talk(stub)
    for position in (len(whole.latents[0]), len(whole.latents[0]) + 5, len(whole.latent)):
        reply = await talk(stub, resume=position)
        assert np.array_equal(reply.latent, whole.latent[position:])
        assert all(frame.position == position for frame in reply.frames[:1])


@pytest.mark.parametrize("parts", [[], [""], [" \n"], ["."], ["😀\0", ""], ["<b>", "</b> ---"]])
async def test_text_without_words_ends_normally(stub, parts):
    reply = await talk(stub, parts)
    assert (reply.kinds, reply.done.finish_reason) == (["accepted", "done"], FINISH_REASON_STOP)


async def test_text_in_another_script_gets_one_notice(stub):
    reply = await talk(stub, ["你好"])
    assert (reply.kinds, reply.done.finish_reason) == (["accepted", "notice", "done"], FINISH_REASON_STOP)


async def test_notices_and_speech_come_before_the_input_ends(stub):
    call = stub.Talk()
    await call.write(TalkRequest(start=TalkStart()))
    assert (await call.read()).HasField("accepted")
    await call.write(TalkRequest(frame=Frame(text="你")))
    notice = (await asyncio.wait_for(call.read(), 60)).notice
    assert notice.code == "unspeakable_script"
    assert all(word in notice.message for word in ("Han", "trio", "--voice"))
    await call.write(TalkRequest(frame=Frame(position=1, text="好 Hi", ends_segment=True)))
    assert (await asyncio.wait_for(call.read(), 60)).HasField("frame")
    call.cancel()


async def test_a_long_frames_notice_comes_before_its_speech(stub):
    reply = await talk(stub, [f"Yes. {' ' * 5000}你好"])
    assert reply.kinds == ["accepted", "notice", "frame", "done"]


async def test_a_closed_stream_leaves_no_work(stub, stage):
    steps = stage.current_load().steps
    call = stub.Talk(iter([TalkRequest(start=TalkStart()), TalkRequest(frame=Frame(text="Go on. " * 500))]))
    while not (await call.read()).HasField("frame"):
        pass
    call.cancel()
    while (load := stage.describe().load).streams or load.sequences:
        await asyncio.sleep(0.01)
    assert 0 < load.steps - steps < 250


async def test_token_parameters_get_one_notice(stub):
    sampling = {"top_k": 50, "stop_token_ids": [7], "repetition_penalty": 1, "temperature": 0.9}
    (notice,) = (await talk(stub, [], **sampling)).notices
    assert notice.code == "no_effect"
    assert notice.message.endswith(": top_k, stop_token_ids.")


@pytest.mark.parametrize("asked", [{"stop": ["x"]}, {"logprobs": 0}, {"min_tokens": 1}, {"ignore_eos": True}])
async def test_what_cannot_be_honoured_is_refused(stub, asked):
    with pytest.raises(grpc.aio.AioRpcError, match=f"cannot honour {next(iter(asked))}"):
        # No frames: a write that races the refusal makes grpc.aio report INTERNAL in its place.
        await talk(stub, [], **asked)


def test_an_abbreviation_makes_no_pause():
    (voice,) = find_voices([MEDIUM])
    assert phonemes.phonemize(voice, "Ask Dr. Smith.") == phonemes.phonemize(voice, "Ask Doctor Smith.")


def test_a_phrase_of_very_many_phonemes_is_encoded_in_pieces():
    (voice,) = find_voices([MEDIUM])
    phrase = "777,777 " * 29 + "7."
    lengths = [(len(ids) - 3) // 2 for ids in phonemes.phoneme_ids(voice, phrase)]
    assert max(lengths) <= phonemes.MOST_PHONEMES < sum(lengths) == len(phonemes.phonemize(voice, phrase))


def test_an_unknown_language_is_refused(tmp_path):
    with pytest.raises(SetupError, match="no language 'zz'"):
        loaded(Talker, edited_voice(tmp_path, "v", espeak={"voice": "zz"}))


async def test_words_of_the_written_text_are_timed_at_any_speed_and_after_a_resume(stub):
    text = "It costs **$1,234** in the shop. Go"
    reply = await talk(stub, [text[:12], text[12:]], words=True)
    assert np.array_equal(reply.latent, (await talk(stub, [text])).latent)
    ends = [0, *(word.text_end for word in reply.words)]
    assert [text[start:end].strip() for start, end in itertools.pairwise(ends)] == text.split()
    lengths = [word.end_seconds - word.start_seconds for word in reply.words]
    assert min(lengths) > 0
    assert lengths[2] > sum(lengths[3:6])  # Eight spoken words, against three.
    seconds = np.cumsum([len(latent) * 256 / 16000 for latent in reply.latents])
    shop, go = reply.words[-2:]
    assert shop.end_seconds + 0.1 < seconds[-2] < go.start_seconds < go.end_seconds < seconds[-1]
    assert (await talk(stub, [text], words=True, resume=len(reply.latent) - 3)).words == reply.words
    fast = await talk(stub, [text], words=True, speed=2)
    assert fast.words[-1].end_seconds == pytest.approx(go.end_seconds / 2, abs=0.05)
