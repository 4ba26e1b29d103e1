"""The windows that the VAD chooses."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.asterisk import RATE, hiss
from tests.support.clips import question
from tutti_runtime.media.audio import decode_audio
from tutti_thinker.asr.speech import MAX_WINDOW, Span, Speech


def sentence():
    return decode_audio(question("What is the capital of France?"))


def windows(speech):
    found = [Span(0, 0)]
    while found[-1].end < len(speech.samples):
        found.append(speech.next_window(found[-1].end))
        assert 0 < found[-1].length <= MAX_WINDOW
    return found[1:]


@settings(max_examples=8)
@given(st.lists(st.sampled_from([0.3, 0.6, 2.9, 3.2, 7, 27.8, 28.3]), min_size=1, max_size=6))
def test_windows_cover_the_recording_and_cut_no_sentence(pauses):
    pieces = [piece for pause in pauses for piece in (hiss(pause), sentence())]
    edges = np.cumsum([len(piece) for piece in pieces]).reshape(-1, 2)
    found = windows(Speech(np.concatenate(pieces)))
    assert found[-1].end == edges[-1, 1]
    for begin, end in edges:
        [window] = [x for x in found if x.begin <= begin + RATE // 5 and end - RATE // 5 <= x.end]
        assert window.length


def test_a_long_gap_gets_a_window_of_its_own():
    before, spoken, after = windows(Speech(np.concatenate([hiss(7), sentence(), hiss(5)])))
    assert before.end / RATE == pytest.approx(6.6, abs=0.4)
    assert spoken.length - len(sentence()) < 1.6 * RATE < after.length


def test_a_very_quiet_speaker_after_a_loud_one_is_found():
    samples = np.concatenate([sentence(), np.zeros(2 * RATE, np.float32), sentence() / 2000])
    speech, quiet = Speech(samples), Span(len(samples) - len(sentence()), len(samples))
    assert speech.length_in(quiet) > 0.7 * quiet.length


def test_the_vad_reads_no_further_than_it_must():
    speech = Speech(np.resize(sentence(), 600 * RATE))
    speech.next_window(0)
    assert speech._read < 40 * RATE
