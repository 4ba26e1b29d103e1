import gc
import os

import numpy as np
import pytest
import torch
from transformers import MimiModel, audio_utils

from tests.support.campplus import campplus_weights, save_campplus
from tests.support.clips import encode
from tests.support.mimi import reference_mimi, tiny_mimi
from tutti.errors import SetupError
from tutti.hub import ModelFiles
from tutti.settings import ModelSettings
from tutti_runtime.media.audio import decode_audio
from tutti_talker.families.minimind_o.speaker_encoder import CamPlusPlus, log_mel
from tutti_talker.families.minimind_o.voice_cloning import load_voices

# Every 24th output of FunASR's CAMPPlus(growth_rate=4, bn_size=2, init_channels=16), on the same inputs.
UPSTREAM = [-0.1953, 0.1528, -0.677, 0.4665, -0.236, 0.6531, 1.7466, 0.4648]


@pytest.fixture
def load(tmp_path):
    def load(*voices, **options):
        absent = {"codec_model": "/absent", "speaker_model": "/absent"}
        settings = ModelSettings(voice=tuple(map(str, voices)), **absent | options)
        return load_voices(settings, ModelFiles(str(tmp_path)))

    return load


def stored(seed=0, **changes):
    generator = torch.Generator().manual_seed(seed)
    codes = torch.randint(2048, (8, 5), generator=generator)
    return {"ref_codes": codes, "spk_emb": torch.randn(192, generator=generator).half()} | changes


def saved(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.save(content, path)
    return path


def recording(path, seconds=4.0, level=0.3, floor=0.0):
    """Bursts of noise with pauses between, as speech has."""
    times = np.arange(int(24_000 * seconds)) / 24_000
    loudness = level * np.sin(2 * np.pi * times).clip(floor)
    samples = loudness * np.random.default_rng(0).uniform(-1, 1, len(times))
    path.write_bytes(encode(samples, 24_000, path.suffix[1:]))
    return path


def sped_up(path, rate):
    """pydub's `speedup(1.5, 150, 25)`, piece by piece, with its stepped fade made smooth."""
    samples, ms = decode_audio(path.read_bytes(), rate), rate // 1000
    first, *middle, last = np.split(samples, range(225 * ms, len(samples), 225 * ms))
    out, ramp = first[: 175 * ms], np.arange(25 * ms, dtype="f4") / (25 * ms)
    for piece in middle:
        crossfade = out[-25 * ms :] * (1 - ramp) + piece[: 25 * ms] * ramp
        out = np.concatenate((out[: -25 * ms], crossfade, piece[25 * ms : 175 * ms]))
    return torch.from_numpy(np.concatenate((out, last)))


def test_campplus_gives_what_upstream_does():
    mel = torch.randn(80, 451, generator=torch.Generator().manual_seed(1))
    np.testing.assert_allclose(CamPlusPlus(campplus_weights())(mel)[::24], UPSTREAM, rtol=0, atol=2e-4)


def test_the_mel_is_the_authors():
    samples = np.random.default_rng(0).uniform(-1, 1, 4000).astype("f4")
    window = audio_utils.window_function(400, "hann", frame_length=512)
    filters = audio_utils.mel_filter_bank(257, 80, 20, 7600, 16_000, "slaney", "slaney")
    mel = audio_utils.spectrogram(samples, window, 512, 160, power=2, mel_filters=filters, log_mel="log")
    np.testing.assert_allclose(log_mel(torch.tensor(samples)), mel - mel.mean(1, keepdims=True), atol=1e-3)


def test_a_recording_gives_mimis_codes_and_a_speaker_vector(load, tmp_path, caplog):
    path = recording(tmp_path / "a=b.flac")
    speaker_model = save_campplus(tmp_path / "campplus", "campplus_cn_common.pt")
    voice = load(f"Ada={path}", codec_model=str(tiny_mimi()), speaker_model=str(speaker_model))["Ada"]
    codes = reference_mimi().encode(sped_up(path, 24_000)[None, None], num_quantizers=8).audio_codes[0].T
    assert voice.codes.shape == (35, 8) and len(codes.unique()) > 50 and torch.equal(voice.codes, codes)
    expected = CamPlusPlus(campplus_weights())(log_mel(sped_up(path, 16_000)))
    torch.testing.assert_close(voice.speaker, expected, rtol=0, atol=1e-3)
    assert "recording" not in caplog.text


def test_a_long_noisy_recording_is_cut_with_warnings_and_mimi_is_freed(load, tmp_path, caplog):
    def models():
        gc.collect()
        return sum(type(thing) is MimiModel for thing in gc.get_objects())

    path, before = recording(tmp_path / "a.wav", 38, level=1, floor=1), models()
    path.write_bytes(path.read_bytes()[:-1000])
    voice = load(f"ada={path}", codec_model=str(tiny_mimi()), speaker_model="none")["ada"]
    assert (voice.codes.shape, voice.speaker, models()) == ((300, 8), None, before)
    assert "is noisy" in caplog.text and "may be clipped" in caplog.text and "is truncated" in caplog.text


def test_voices_from_the_flag_come_first_override_the_checkpoints_and_need_no_model(load, tmp_path):
    assert load() == {}
    saved(tmp_path / "voices_unseen.pt", {"moon": {"ref_codes": stored()["ref_codes"].int()}})
    saved(tmp_path / "model/speaker/voices.pt", {"eric": stored(1), "dylan": stored(2)})
    voices = load(saved(tmp_path / "own=1.pt", {"Dylan": stored(3)}))
    assert list(voices) == ["Dylan", "eric", "moon"]
    assert torch.equal(voices["Dylan"].codes, stored(3)["ref_codes"].T)
    torch.testing.assert_close(voices["Dylan"].speaker, stored(3)["spk_emb"].float())
    assert (voices["moon"].codes.dtype, voices["moon"].speaker) == (torch.int64, None)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ([1], "cannot be read"),
        ({"ada": os.getcwd}, "cannot be read"),
        ({"ada": torch.ones(3)}, "is not a voice"),
        ({"ada": stored(ref_codes=torch.full((8, 5), 2048))}, "is not a voice"),
        ({"ada": stored(ref_codes=torch.ones(5, 8).long())}, "is not a voice"),
        ({"ada": stored(ref_codes=torch.ones(8, 5))}, "is not a voice"),
        ({"ada": stored(spk_emb=torch.ones(191))}, "192 finite"),
        ({"ada": stored(spk_emb=torch.full((192,), torch.nan))}, "192 finite"),
        ({"ada": stored(), "ADA": stored()}, "'ADA' twice"),
    ],
)
def test_a_bad_file_of_voices_is_refused(load, tmp_path, content, cause):
    with pytest.raises(SetupError, match=cause):
        load(saved(tmp_path / "own.pt", content))


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"seconds": 2.6}, "is 2.6 seconds"), ({"seconds": 121}, "over 120"), ({"level": 0.01}, "silent")],
)
def test_a_bad_recording_is_refused_before_any_model_is_looked_for(load, tmp_path, options, cause):
    with pytest.raises(SetupError, match=cause):
        load(f"ada={recording(tmp_path / 'a.wav', **options)}")


def test_wrong_entries_and_wrong_weights_are_named(load, tmp_path):
    saved(tmp_path / "campplus_cn_common.bin", {"other": torch.ones(1)})
    for entry, cause in [
        ("ada", "Give NAME=RECORDING"),
        ("ada=absent.wav", "absent.wav, which is not a file"),
        ("absent.pt", "absent.pt, which is not a file"),
        (f"ada={__file__}", "cannot be read as sound"),
        (f"ada={recording(tmp_path / 'a.wav')}", "not those of CAM"),
    ]:
        with pytest.raises(SetupError, match=cause):
            load(entry, speaker_model=str(tmp_path))
