"""Kokoro's real weights: against the whole ONNX graph, as a GPU runs it, and served and transcribed."""

import jiwer
import numpy as np
import onnx
import onnxruntime
import openai
import pytest
import torch
from pypinyin import Style, lazy_pinyin
from transformers import pipeline

from tests.support.code2wav_calls import vocode
from tests.support.graphs import ReplayingBackend
from tests.support.kokoro import voices_folder
from tests.support.mirror import MODEL, mirror_of
from tests.support.piper import channel_to, loaded
from tests.support.processes import ServerProcess
from tutti import catalogue, tensors
from tutti.settings import StageSettings
from tutti.v1.code2wav_pb2_grpc import Code2WavServiceStub
from tutti.v1.talker_pb2 import TalkRequest, TalkStart
from tutti.v1.talker_pb2_grpc import TalkerServiceStub
from tutti.v1.tensor_pb2 import Frame
from tutti_code2wav.families.kokoro.vocoder import KokoroVocoder
from tutti_code2wav.service import Code2Wav
from tutti_runtime.families.kokoro import graph
from tutti_talker.service import Talker

pytestmark = pytest.mark.slow
KOKORO = catalogue.resolve("kokoro")


@pytest.fixture(scope="module")
def talker():
    return loaded(Talker, voices_folder(), tts_model="kokoro")


@pytest.fixture(scope="module")
def code2wav():
    return loaded(Code2Wav, tts_model="kokoro")


async def talk(stage, text, **start):
    requests = [TalkRequest(start=TalkStart(**start)), TalkRequest(frame=Frame(text=text))]
    async with channel_to(stage) as channel:
        return [x.frame async for x in TalkerServiceStub(channel).Talk(iter(requests)) if x.HasField("frame")]


async def samples_of(stage, frames, **options):
    async with channel_to(stage) as channel:
        return (await vocode(Code2WavServiceStub(channel), frames, **options)).samples


def whole_graph(phonemes, voice):
    """Its samples, and its pitch."""
    model = onnx.load(KOKORO.files().get("onnx/model.onnx"))
    model.graph.output.append(onnx.ValueInfoProto(name=graph.PITCH_VALUE))
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    vocabulary = KOKORO.files().read_json("tokenizer.json")["model"]["vocab"]
    feed = {
        "input_ids": [[0, *map(vocabulary.get, phonemes), 0]],
        "style": np.fromfile(voices_folder() / f"{voice}.bin", "f4").reshape(-1, 1, 256)[len(phonemes) - 1],
        "speed": np.ones(1, "f4"),
    }
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feed)


def snr(found, wanted):
    return 10 * np.log10(np.square(wanted).sum() / np.square(found - wanted).sum())


async def test_the_two_stages_give_the_whole_graphs_samples(talker, code2wav):
    (frame,) = await talk(talker, "你好。", voice="zm_yunxi")
    whole, pitch = whole_graph("ni↓xau↓.", "zm_yunxi")
    played = tensors.decode(frame.tensors[graph.PLAYED])[:, 0] > 0
    whole = whole.reshape(len(played), -1)
    assert 0 < np.abs(whole[~played]).max() < np.abs(whole).max() / 30
    np.testing.assert_allclose(tensors.decode(frame.tensors[graph.PITCH]).ravel(), pitch[0], atol=0.01)
    # A rounding error in the pitch can turn a phase of the excitation from π to -π.
    chained = snr(await samples_of(code2wav, [frame]), whole[played].ravel())
    frame.tensors[graph.PITCH].CopyFrom(tensors.encode(pitch.reshape(-1, 2)))
    same_pitch = snr(await samples_of(code2wav, [frame]), whole[played].ravel())
    print(f"SNR: {chained:.0f} dB, and {same_pitch:.0f} dB from the same pitch")
    assert chained > 20 and same_pitch > 70


async def test_words_are_timed_where_the_voice_is_loud(talker):
    text = "Stop, now. Then pay $25."
    requests = [TalkRequest(start=TalkStart(include_words=True)), TalkRequest(frame=Frame(text=text))]
    async with channel_to(talker) as channel:
        responses = [x async for x in TalkerServiceStub(channel).Talk(iter(requests))]
    frames = [x.frame.tensors for x in responses if x.HasField("frame")]
    energy, played = (
        np.concatenate([tensors.decode(x[name]) for x in frames]) for name in (graph.ENERGY, graph.PLAYED)
    )
    loud = energy[played[:, 0] > 0].max(axis=1) > 0
    words = [word for x in responses for word in x.words.words]
    assert [word.text_end for word in words] == [5, 10, 15, 19, 24]
    within = np.zeros_like(loud)
    for word in words:
        within[round(word.start_seconds * 40) : round(word.end_seconds * 40)] = True
    assert (loud == within).mean() > 0.8


async def test_either_stage_resumes_with_the_same_bytes(talker, code2wav):
    frames = await talk(talker, "Hi. 好。", voice_follows_language=True)
    assert [frame.voice for frame in frames] == ["", "zf_xiaoxiao"]
    rest = await talk(
        talker, "Hi. 好。", voice_follows_language=True, resume={"position": frames[1].position}
    )
    assert rest == frames[1:]
    whole = await samples_of(code2wav, frames)
    assert np.array_equal(await samples_of(code2wav, frames, resume=len(whole) - 5000), whole[-5000:])


async def test_a_padded_replay_gives_the_cpus_samples(talker, code2wav):
    (frame,) = await talk(talker, "Hi.")
    card = ReplayingBackend(threads=1)
    vocoder = KokoroVocoder(KOKORO, card, StageSettings())
    rows = torch.cat([torch.tensor(tensors.decode(frame.tensors[spec.name])) for spec in graph.FRAME], 1)
    with torch.no_grad():
        vocoder.decode([torch.zeros(64, rows.shape[1])])
        (found,) = vocoder.decode([rows])
    assert len(rows) < 64 and card.graphs.count == 1 and card.graphs.replays
    assert snr(found.numpy(), await samples_of(code2wav, [frame])) > 70


@pytest.fixture
def hub(tmp_path):
    """A mirror with the model and some of its voices, where the hub has them."""
    names = ("config.json", "tokenizer.json", "onnx/model.onnx")
    files = {name: KOKORO.files().get(name).read_bytes() for name in names}
    for voice in ("af_heart", "bm_george", "zf_xiaoxiao", "ef_dora"):
        files[f"voices/{voice}.bin"] = (voices_folder() / f"{voice}.bin").read_bytes()
    with mirror_of(files, tmp_path) as mirror:
        yield mirror


def test_voices_are_fetched_on_first_use_and_whisper_understands_them(hub):
    whisper = pipeline("automatic-speech-recognition", "openai/whisper-base", device="cpu")
    # The preset's precision.
    flags = ("--code2wav-quantization", "int8", "--voice-map", "fable=bm_george")
    with ServerProcess("serve", MODEL, *flags, env=hub.variables) as server:
        server.ready()
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)

        def heard(text, language, voice="alloy", speed=1):
            pcm = client.audio.speech.create(
                model="kokoro", input=text, voice=voice, speed=speed, response_format="pcm"
            ).content
            samples = np.frombuffer(pcm, "<i2") / 32768
            count = len(samples) * 2 // 3
            at_16_khz = np.fft.irfft(np.fft.rfft(samples)[: count // 2 + 1], count).astype("f4") * 2 / 3
            words = whisper(at_16_khz, generate_kwargs={"language": language, "num_beams": 1})["text"]
            print(f"{voice}, {len(samples) / 24_000:.1f} s: {words}")
            return "".join(char for char in words.lower() if char.isalpha() or char == " ").strip()

        assert {path.rpartition("/")[2] for path in hub.paths if "/voices/" in path} == {"af_heart.bin"}
        with pytest.raises(openai.APIStatusError, match="am_adam is not at hand") as refusal:
            heard("Hi.", "en", "am_adam")
        assert (refusal.value.status_code, refusal.value.code) == (503, "voice_unavailable")
        english = "the little boy found a purple button near the church"
        assert jiwer.wer(english, heard(f"{english}.", "en")) <= 0.1
        assert jiwer.wer(english, heard(f"{english}.", "en", "fable", 1.5)) <= 0.1
        # Whisper may write traditional characters, so syllables and their tones are compared.
        mandarin = "今天天气很好，我想去银行买一点东西。"
        said, found = (
            " ".join(lazy_pinyin(text, Style.TONE3, errors="ignore"))
            for text in (mandarin, heard(mandarin, "zh"))
        )
        assert jiwer.wer(said, found) <= 0.15
        assert "iphone" in heard("我买了一个新的 iPhone。", "zh")
        assert jiwer.wer("la casa es muy grande", heard("La casa es muy grande.", "es")) <= 0.2
