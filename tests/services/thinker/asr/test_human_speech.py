"""Recordings of people, on real weights."""

import re
import statistics
import zlib
from itertools import pairwise

import numpy as np
import pytest

from benchmarks.human_speech import Clip, word_error_rate
from tests.support.asterisk import RATE, hiss, joined, mixed
from tutti.v1.prompt_pb2 import Recording

SENTENCES = ["agent-alreadyon", "auth-incorrect", "conf-onlyperson", "vm-nobodyavail", "privacy-prompt"]
SENTENCES += ["all-circuits-busy-now", "pbx-invalid", "conf-getpin"]


def hear(whisper, samples, **options):
    return list(whisper.transcribe(samples, Recording(**options)))


def errors(said, segments, language="en"):
    return word_error_rate([Clip(said, None, language)], ["".join(segment.text for segment in segments)])


@pytest.mark.slow
def test_late_speech_has_its_time_and_loses_nothing_at_the_seam(whisper, people):
    said, samples = joined(hiss(7), *map(people.prompt, SENTENCES))
    segments = hear(whisper, samples, timestamps=True)
    assert len({segment.seek for segment in segments}) > 1
    assert errors(said, segments) < 3
    assert segments[0].start_seconds == pytest.approx(7.5, abs=0.25)


def test_music_alone_gives_no_words(whisper, people):
    assert hear(whisper, people.music(12, start=30)) == []


@pytest.mark.slow
def test_an_opening_of_music_does_not_fix_the_language(whisper, people):
    said, samples = joined(people.music(35), people.prompt("conf-onlyperson", "es"))
    segments = hear(whisper, samples, timestamps=True)
    assert {segment.language for segment in segments} == {"es"}
    assert errors(said, segments, "es") < 20
    assert segments[0].start_seconds > 35


def test_two_languages_in_one_window(whisper, people):
    said, samples = joined(people.prompt("auth-incorrect"), people.prompt("conf-onlyperson", "es"))
    segments = hear(whisper, samples)
    assert [segment.language for segment in segments] == ["en", "es"]
    assert errors(said, segments, "mixed") < 10


def test_translation(whisper, people):
    [segment] = hear(whisper, people.prompt("conf-onlyperson", "es")[1], translate=True)
    assert "the only person" in segment.text
    assert segment.language == "es"


@pytest.mark.slow
@pytest.mark.parametrize("digit", "2589")
def test_a_single_word(whisper, people, digit):
    said, samples = people.prompt(f"digits/{digit}")
    assert errors(said, hear(whisper, samples)) == 0


@pytest.mark.slow
def test_speech_under_music_and_speech_that_the_vad_misses(whisper, people, monkeypatch):
    said, samples = people.prompt("conf-onlyperson")
    assert errors(said, hear(whisper, mixed(samples, people.music(9, start=20), 3))) < 15
    monkeypatch.setattr("tutti.vad.Silero.probabilities", lambda _, block: np.zeros(len(block) // 512))
    assert errors(said, hear(whisper, samples)) == 0


def trimmed(samples):
    loud = np.flatnonzero(np.abs(samples) > 0.03 * np.abs(samples).max())
    return samples[loud[0] : loud[-1]]


def test_words_have_the_times_at_which_they_were_placed(whisper, people):
    days = [trimmed(people.prompt(f"digits/day-{n}")[1]) for n in range(1, 7)]
    pieces = [
        x
        for pause, day in zip([1.5, 0.02, 0.05, 1, 0.02, 0.4], days, strict=True)
        for x in (hiss(pause), day)
    ]
    placed = np.cumsum([len(piece) for piece in pieces]) / RATE
    segments = hear(whisper, np.concatenate(pieces), word_timestamps=True)
    words = [word for segment in segments for word in segment.words]
    assert errors("Monday Tuesday Wednesday Thursday Friday Saturday", segments) == 0
    off = np.abs([time for word in words for time in (word.start_seconds, word.end_seconds)] - placed)
    assert statistics.median(off) < 0.1
    assert off.max() < 0.3
    assert all(x.end_seconds <= y.start_seconds for x, y in pairwise(words))
    assert all(0.1 < word.probability <= 1 for word in words)


def test_the_fields_of_a_segment(whisper, people):
    segments = hear(whisper, people.prompt("auth-incorrect")[1], word_timestamps=True)
    text = "".join(segment.text for segment in segments)
    assert len(segments) == 2
    for segment in segments:
        assert "".join(word.word for word in segment.words) == segment.text
        assert whisper.tokenizer.text(segment.token_ids).strip() == segment.text.strip()
        assert -0.5 < segment.avg_logprob < 0 < segment.no_speech_prob < 0.2
        assert segment.compression_ratio == pytest.approx(
            len(text) / len(zlib.compress(text.encode())), abs=0.02
        )


@pytest.mark.slow
def test_numbers_are_written_whole(whisper, people):
    _, samples = people.prompt("demo-instruct")
    text = "".join(segment.text for segment in hear(whisper, samples))
    assert {"500", "600", "1234"} <= set(re.findall(r"\d+", text)), text
