"""What each lossy setting of `compact` loses beside float32, in writing, hearing and speaking.

Then its word error rate on recordings of people, beside other libraries on the same weights.
"""

import argparse
import functools
import math
import re
from pathlib import Path

import jiwer
import numpy as np
import torch

from benchmarks import human_speech
from benchmarks.quantized import scores
from benchmarks.report import Targets, machine
from tests.support.clips import encode, spoken
from tests.support.piper import HIGH, MEDIUM, Reference
from tutti.bench.prompts import THINGS, natural_prompts
from tutti.catalogue import resolve
from tutti.settings import ComputeSettings, ModelSettings, StageSettings
from tutti.v1.prompt_pb2 import Recording
from tutti_code2wav.families.piper.vocoder import PiperVocoder
from tutti_runtime.backends import select_backend
from tutti_runtime.media.audio import decode_audio
from tutti_thinker.asr import whisper

SETTINGS = {
    "float32": {},
    "--dtype bfloat16": {"dtype": "bfloat16"},
    "--quantization int8": {"quantization": "int8"},
}
PASSAGES, PASSAGE_TOKENS = 16, 1024
VOICES = ("en_US-john-medium", MEDIUM, HIGH)
QUESTIONS = (
    "What do you know about {}?",
    "Why are {} important?",
    "Please tell me a short story about {} and {}.",
    "I read about {} last week, and now I wonder what they have to do with {}.",
)
NOISE_DECIBELS = 8


def perplexity(backend, passages=PASSAGES, length=PASSAGE_TOKENS):
    return scores.perplexity(scores.tutti_logits("compact", backend), scores.passages(passages, length))


def recording(text, voice, noise=0.0):
    samples, rate = spoken(text, voice)
    random = np.random.default_rng(len(text))
    # Half of the noise is hiss, and half is the murmur of the same voice saying other parts of the text.
    murmur = sum(np.roll(samples, shift) for shift in random.integers(len(samples), size=8))
    hiss = random.standard_normal(len(samples))
    mixed = samples + noise * samples.std() * (murmur / murmur.std() + hiss) / 2**0.5
    return text, decode_audio(encode(mixed / np.abs(mixed).max(), rate))


def recordings(folder):
    """Each set is a list of texts and their samples."""
    asked = [text.format(THINGS[n], THINGS[n - 5]) for text in QUESTIONS for n in range(len(THINGS))]
    prompts, noise = natural_prompts(0), 10 ** (-NOISE_DECIBELS / 20)
    talks = [" ".join(next(prompts) for _ in range(1 + n % 4)) for n in range(12)]
    short = [(text, VOICES[n % 3]) for n, text in enumerate(asked)]
    sets = {
        "questions": [recording(*pair) for pair in short],
        "noisy questions": [recording(*pair, noise) for pair in short],
        "noisy talks": [recording(text, VOICES[n % 3], noise) for n, text in enumerate(talks)],
    }
    if folder:
        sounds = sorted(path for path in folder.iterdir() if path.suffix != ".txt")
        sets[folder.name] = [
            (x.with_suffix(".txt").read_text(), decode_audio(x.read_bytes())) for x in sounds
        ]
    return sets


def transcript(model, samples):
    return "".join(segment.text for segment in model.transcribe(samples, Recording()))


def word_error_rate(model, clips):
    said, heard = [text for text, _ in clips], [transcript(model, samples) for _, samples in clips]
    return 100 * jiwer.wer(
        *([re.sub(r"[^\w\s]", "", text.lower()) for text in side] for side in (said, heard))
    )


def voice_decibels(backend):
    """How far the vocoder's error lies below the sound of the voice's own graph."""
    latent, expected = Reference(MEDIUM).say(next(natural_prompts(0)).partition(". ")[0])
    vocoder = PiperVocoder(resolve("piper"), backend, StageSettings())
    stream = vocoder.open(argparse.Namespace(voice=MEDIUM))
    chunks = [*stream.push({vocoder.info.takes[0].name: torch.from_numpy(latent)}), *stream.end_segment()]
    found = torch.cat([vocoder.decode([chunk.job])[0] for chunk in chunks]).numpy()
    return 20 * math.log10(expected.std() / (found - expected).std())


def compare_settings(targets, sets):
    words = [f"{name}, {sum(len(text.split()) for text, _ in clips)} words" for name, clips in sets.items()]
    print(f"\n| setting | perplexity | {' | '.join(words)} | voice |\n{'|---' * (len(sets) + 3)}|")
    exact = None
    for name, settings in [("float32, Whisper on 30 s windows", {}), *SETTINGS.items()]:
        backend = select_backend(ComputeSettings(device="cpu", **settings))
        model = whisper.Whisper(ModelSettings().asr_model, backend, short_windows=exact is not None)
        score, *rates = found = perplexity(backend), *(word_error_rate(model, x) for x in sets.values())
        exact = exact or found
        cells = [f"{score:.3f} ({score / exact[0] - 1:+.2%}{targets.require(name, score < 1.02 * exact[0])})"]
        cells += [
            f"{x:.1f}%{targets.require(name, x <= base + 1)}"
            for x, base in zip(rates, exact[1:], strict=True)
        ]
        print(f"| {name} | {' | '.join(cells)} | {voice_decibels(backend):.0f} dB |", flush=True)


def compare_libraries(targets, sets, with_faster_whisper):
    """Tutti as it is served by default. It may be one point worse than the best of the others."""
    name, backend = ModelSettings().asr_model, select_backend(ComputeSettings(device="cpu"), may_round=True)
    model = whisper.Whisper(name, backend)
    sides = {
        "Tutti": functools.partial(transcript, model),
        "transformers": human_speech.transformers_whisper(name),
    }
    if with_faster_whisper:
        sides["faster-whisper"] = human_speech.faster_whisper(name)
    print(f"\n| human speech | words | {' | '.join(sides)} |\n{'|---' * (len(sides) + 2)}|")
    for kind, clips in sets.items():
        ours, *theirs = (
            human_speech.word_error_rate(clips, [side(clip.samples) for clip in clips])
            for side in sides.values()
        )
        cells = [
            f"{ours:.1f}%{targets.require(kind, ours <= min(theirs) + 1)}",
            *(f"{x:.1f}%" for x in theirs),
        ]
        print(
            f"| {kind} | {sum(len(clip.text.split()) for clip in clips)} | {' | '.join(cells)} |", flush=True
        )
    errors = human_speech.word_time_errors(model, sets["plain"])
    median = np.median(errors)
    print(
        f"\nWord times beside wav2vec2's, {len(errors) // 2} words: {median:.2f} s apart in the median"
        f"{targets.require('word times', median <= 0.2)}, and {np.mean(errors <= 0.2):.0%} within 0.2 s."
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["settings", "human-speech"], help="one of the two tables")
    parser.add_argument(
        "--clips", type=Path, help="settings: a folder of further recordings, each with its words in NAME.txt"
    )
    parser.add_argument(
        "--manifest",
        type=Path,
        action="append",
        default=[],
        metavar="FOLDER",
        help="human speech: more recordings, each with `file`, `transcript` and `language` in manifest.json",
    )
    parser.add_argument("--faster-whisper", action="store_true", help="human speech: compare with it too")
    args, targets = parser.parse_args(), Targets()
    torch.set_grad_enabled(False)
    print(machine())
    if args.only != "human-speech":
        compare_settings(targets, recordings(args.clips))
    if args.only != "settings":
        sets = human_speech.asterisk_sets()
        for folder in args.manifest:
            sets |= human_speech.manifest_sets(folder)
        compare_libraries(targets, sets, args.faster_whisper)
    targets.finish()


if __name__ == "__main__":
    main()
