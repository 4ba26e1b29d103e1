"""Speech and sound files for tests, made on the spot."""

import functools
import io

import av
import numpy as np
from huggingface_hub import hf_hub_download, try_to_load_from_cache
from piper import PiperVoice, SynthesisConfig

from tutti.sound import FORMATS
from tutti_talker.families.piper.phonemes import espeak

CONTAINERS = ("wav", "mp3", "flac", "ogg", "m4a", "webm")


@functools.cache
def spoken(text, voice="en_US-john-medium", language=None):
    """(float32 samples, rate) from stock Piper with its noise off. The samples are shared, so read-only.

    With a `language` such as "de", the voice says that language's sounds, with a heavy accent.
    """
    piper = _voice(voice)
    config, quiet = piper.config, SynthesisConfig(noise_scale=0.0, noise_w_scale=0.0)
    # Not `synthesize`, which would start espeak-ng a second time.
    sentences = espeak().phonemize(language or config.espeak_voice, text, config.vowel_clusters)
    sounds = [piper.phoneme_ids_to_audio(piper.phonemes_to_ids(x), quiet) for x in sentences if x]
    samples = np.concatenate([sound / np.abs(sound).max() for sound in sounds]).astype(np.float32)
    samples.flags.writeable = False
    return samples, config.sample_rate


def question(text):
    """A wav file of someone saying `text`."""
    return encode(*spoken(text), "wav")


def encode(samples, rate, container="wav", *, to_rate=None, channels=1, codec=None, options=None):
    """A file's bytes, with the mono `samples` in each channel.

    A codec that lacks the rate asked for (Opus has five) gets its next higher one. `options` go to the muxer.
    """
    muxer, codec = FORMATS[container].container, codec or FORMATS[container].codec
    layout = f"{channels}c"
    packed = np.repeat(np.asarray(samples, np.float32), channels)[None]
    file = io.BytesIO()
    with av.open(file, "w", format=muxer, container_options=options or {}) as output:
        stream = output.add_stream(codec, rate=_supported_rate(codec, to_rate or rate), layout=layout)
        stream.codec_context.options = {"strict": "experimental"}  # FFmpeg's own Vorbis encoder asks for it.
        output.start_encoding()
        if packed.size:
            frame = av.AudioFrame.from_ndarray(packed, format="flt", layout=layout)
            frame.sample_rate, frame.pts = rate, 0
            output.mux(stream.encode(frame))
        output.mux(stream.encode(None))
    return file.getvalue()


def _supported_rate(codec, wanted):
    rates = av.Codec(codec, "w").audio_rates or [wanted]
    return min((rate for rate in rates if rate >= wanted), default=max(rates))


@functools.cache
def _voice(name):
    locale, speaker, quality = name.split("-")
    model = f"{locale.split('_')[0]}/{locale}/{speaker}/{quality}/{name}.onnx"
    return PiperVoice.load(_voice_file(model), _voice_file(f"{model}.json"))


def _voice_file(filename):
    cached = try_to_load_from_cache("rhasspy/piper-voices", filename)
    return cached if isinstance(cached, str) else hf_hub_download("rhasspy/piper-voices", filename)
