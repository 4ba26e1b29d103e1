"""For `benchmarks.quality`: Whisper's word error rate on recordings of people, beside other libraries'."""

import collections
import difflib
import json
import re
import sys

import jiwer
import numpy as np
import torch
from transformers import AutoModelForCTC, AutoProcessor, WhisperForConditionalGeneration
from transformers.models.whisper.english_normalizer import BasicTextNormalizer, EnglishTextNormalizer

from benchmarks.peers import FOLDER
from benchmarks.peers.models import ctranslate2_int8
from tests.support import asterisk
from tests.support.asterisk import RATE, hiss, joined, mixed, music
from tutti.v1.prompt_pb2 import Recording
from tutti_runtime.media.audio import decode_audio

_ENGLISH, _OTHER = EnglishTextNormalizer({}), BasicTextNormalizer(remove_diacritics=True)
# The languages of a clip that has several.
_MIXED = "mixed"

Clip = collections.namedtuple("Clip", "text samples language", defaults=["en"])


def _evenly(names, count):
    return [names[n] for n in np.linspace(0, len(names) - 1, count, dtype=int)]


def sentences(language, count=None, skip=0):
    """Prompts of 6 to 30 words whose transcripts have no digits and no remarks. Without `count`, all."""
    texts = asterisk.transcripts(language)
    plain = [x for x in texts if 6 <= len(texts[x].split()) <= 30 and not re.search(r"[\d\[(<*#]", texts[x])]
    return [asterisk.prompt(name, language) for name in _evenly(plain[skip:], count or len(plain))]


def asterisk_sets():
    texts, talk = asterisk.transcripts("en"), sentences("en", 40, skip=2)
    words = [name for name in texts if name.startswith("digits/") and texts[name].isalpha()]
    noises, others = (hiss(30), music(30, start=20)), asterisk.LANGUAGES[1:]
    return {
        "plain": [Clip(*pair) for pair in sentences("en", 16)],
        "noisy": [
            Clip(text, mixed(samples, noises[n % 2], 5))
            for n, (text, samples) in enumerate(sentences("en", 16, skip=1))
        ],
        "long": [Clip(*joined(*talk[:20], pause=0.2)), Clip(*asterisk.prompt("basic-pbx-ivr-main"))],
        "late start": [Clip(*joined(hiss(7), *talk[20:28])), Clip(*joined(music(35), *talk[28:34]))],
        "single words": [Clip(*asterisk.prompt(name)) for name in _evenly(words, 24)],
        "foreign": [Clip(*pair, language) for language in others for pair in sentences(language, 5)],
        "two languages": [
            Clip(*joined(talk[34 + n], *sentences(language, 2, skip=1)), _MIXED)
            for n, language in enumerate(others)
        ],
    }


def manifest_sets(folder):
    """manifest.json lists `file`, `transcript` and `language`. A file's name up to its first - is its set."""
    sets = collections.defaultdict(list)
    for entry in json.loads((folder / "manifest.json").read_text(encoding="utf-8-sig")):
        path = folder / entry["file"]
        kind, dash, _ = path.name.partition("-")
        clip = Clip(entry["transcript"], decode_audio(path.read_bytes()), entry.get("language", "en"))
        sets[f"{folder.name}: {kind}" if dash else folder.name].append(clip)
    return sets


def word_error_rate(clips, heard):
    """In percent, after Whisper's own normalizers: "five" is "5", and accents do not count."""
    normalizers = [_ENGLISH if clip.language == "en" else _OTHER for clip in clips]
    said = [normalize(clip.text) for normalize, clip in zip(normalizers, clips, strict=True)]
    return 100 * jiwer.wer(
        said, [normalize(text) for normalize, text in zip(normalizers, heard, strict=True)]
    )


@torch.no_grad()
def word_time_errors(whisper, clips, name="facebook/wav2vec2-base-960h"):
    """How many seconds each start and end lies from a CTC model's, for the English words that both hear."""
    processor, reference, errors = (
        AutoProcessor.from_pretrained(name),
        AutoModelForCTC.from_pretrained(name),
        [],
    )
    frame = reference.config.inputs_to_logits_ratio / RATE
    for clip in clips:
        ids = (
            reference(**processor(clip.samples, sampling_rate=RATE, return_tensors="pt")).logits[0].argmax(-1)
        )
        theirs = processor.decode(ids, output_word_offsets=True).word_offsets
        segments = whisper.transcribe(clip.samples, Recording(word_timestamps=True))
        ours = [word for segment in segments for word in segment.words]
        spelled = [re.sub(r"[^A-Z']", "", word.word.upper()) for word in ours]
        matcher = difflib.SequenceMatcher(None, spelled, [word["word"] for word in theirs], autojunk=False)
        for i, j, count in matcher.get_matching_blocks():
            for word, other in zip(ours[i : i + count], theirs[j : j + count], strict=True):
                errors.append(word.start_seconds - other["start_offset"] * frame)
                errors.append(word.end_seconds - other["end_offset"] * frame)
    return np.abs(errors)


def transformers_whisper(name):
    """Its default search, in float32. A recording over 30 s takes its sequential long-form decoding."""
    processor = AutoProcessor.from_pretrained(name)
    model = WhisperForConditionalGeneration.from_pretrained(name, dtype=torch.float32)

    @torch.no_grad()
    def transcribe(samples):
        if len(samples) > 30 * RATE:
            whole = {"truncation": False, "padding": "longest", "return_attention_mask": True}
            inputs = processor(samples, sampling_rate=RATE, return_tensors="pt", **whole)
            tokens = model.generate(**inputs, task="transcribe", return_timestamps=True)
        else:  # Given the features, it would encode them twice: once to detect the language.
            features = processor(samples, sampling_rate=RATE, return_tensors="pt").input_features
            tokens = model.generate(encoder_outputs=model.get_encoder()(features), task="transcribe")
        return processor.decode(tokens[0], skip_special_tokens=True)

    return transcribe


def faster_whisper(name):
    """Converted from `name`. Its defaults (five beams, temperature fallback) with its VAD, in int8."""
    folder = ctranslate2_int8(name)
    sys.path.append(str(FOLDER / "faster-whisper"))
    from faster_whisper import WhisperModel

    model = WhisperModel(str(folder), "cpu", compute_type="int8", cpu_threads=torch.get_num_threads())
    return lambda samples: "".join(segment.text for segment in model.transcribe(samples, vad_filter=True)[0])
