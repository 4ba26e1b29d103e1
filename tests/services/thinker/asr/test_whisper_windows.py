"""Which windows are tried and which results are accepted, with a scripted model."""

import copy
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from tutti.v1.prompt_pb2 import Recording
from tutti_runtime.media.cancel import CancelledError
from tutti_thinker.asr.pauses import quietest
from tutti_thinker.asr.whisper import Segment
from tutti_thinker.asr.whisper_decode import repeating_tail


class Scripted:
    """Decodes each window as the next script: a list of text and of times in seconds."""

    max_tokens = 448

    def __init__(self, tokenizer, scripts, language):
        self.tokenizer, self.scripts, self.language = tokenizer, iter(scripts), language
        self.decoder = self
        self.windows = []
        self.steps = 0

    def encoder(self, features):
        self.windows.append(features.shape[1] // 100)

    def start(self, encoded):
        script = next(self.scripts)
        tokens = [token for part in script["says"] for token in self.tokens_of(part)]
        return SimpleNamespace(length=0, **script, tokens=tokens, rest=None)

    def tokens_of(self, part):
        if isinstance(part, str):
            return self.tokenizer._encode(part)
        return [self.tokenizer.first_timestamp + round(part * 50)]

    def feed(self, state, tokens):
        tokenizer, logits = self.tokenizer, torch.zeros(51865)
        self.steps += 1
        state.length += len(tokens)
        if tokens == [tokenizer.start]:
            logits[tokenizer.languages[self.language]] = state.language_logit
            return logits
        if len(tokens) > 1:
            state.rest = iter(state.tokens)
        logits[next(state.rest, tokenizer.end)] = state.logit
        return logits


def says(*parts, logit=50, language_logit=50):
    return {"says": parts, "logit": logit, "language_logit": language_logit}


@pytest.fixture
def scripted(whisper):
    def make(*scripts, language="en"):
        made = copy.copy(whisper)
        made._model = Scripted(whisper.tokenizer, scripts, language)
        return made, made._model

    return make


def syllables(seconds, pause_at=None):
    time = np.arange(int(seconds * 16000)) / 16000
    level = 1.2 + np.sin(time * 25)
    if pause_at:
        level[np.abs(time - pause_at) < 0.15] = 0
    return (0.1 * level * np.sin(time * 2000)).astype(np.float32)


def texts(segments):
    return [segment.text for segment in segments]


@pytest.mark.parametrize(("seconds", "window"), [(1, 8), (6, 8), (8, 10), (9, 15), (18, 20), (19, 30)])
def test_one_pass_on_the_smallest_window_that_fits(scripted, seconds, window):
    whisper, model = scripted(says(" Hello."))
    assert texts(whisper.transcribe(syllables(seconds), Recording())) == ["Hello."]
    assert model.windows == [window]


@pytest.mark.parametrize(
    "short",
    [says(" Who is it? Who is it?"), says(" Mumble.", logit=8), says(" Hallo.", language_logit=2)],
    ids=["repeats", "unsure of the words", "unsure of the language"],
)
def test_a_poor_result_on_a_short_window_is_retried_on_the_full_one(scripted, short):
    whisper, model = scripted(short, says(" Hello."))
    assert texts(whisper.transcribe(syllables(2), Recording())) == ["Hello."]
    assert model.windows == [8, 30]


def test_a_speaker_may_repeat_a_phrase(scripted):
    twice = says(" Who is it? Who is it?")
    whisper, _ = scripted(twice, twice)
    assert texts(whisper.transcribe(syllables(2), Recording())) == ["Who is it? Who is it?"]


def test_an_endless_loop_is_cut_to_one_repetition(scripted):
    endless = says(" Well," + " who is it?" * 100)
    whisper, _ = scripted(endless, endless)
    assert texts(whisper.transcribe(syllables(1), Recording())) == ["Well, who is it?"]


def test_windows_meet_in_a_pause_and_are_transcribed_only_when_asked_for(scripted):
    whisper, model = scripted(says(0, " One.", 9, 9, " Two.", 26), says(0, " Three.", 5))
    segments = whisper.transcribe(syllables(31, pause_at=26), Recording())
    first = next(segments)
    assert (first.text, model.windows) == ("One. Two.", [30])
    [second] = segments
    assert (second.text, model.windows) == (" Three.", [30, 8])
    assert second.start == pytest.approx(26, abs=0.15)


def test_what_whisper_left_out_of_a_window_is_transcribed_again(scripted):
    whisper, _ = scripted(says(0, " One.", 12), says(0, " Two.", 13))
    one, two = whisper.transcribe(syllables(25, pause_at=12.2), Recording(timestamps=True))
    assert (one.text, two.text) == ("One.", " Two.")
    assert one.end == two.start == pytest.approx(12.2, abs=0.15)


def test_chinese_is_detected_and_gets_no_spaces(scripted):
    whisper, _ = scripted(says(0, "你好。", 1, 1, "天空是蓝色的", 2), language="zh")
    segments = list(whisper.transcribe(syllables(2), Recording(timestamps=True)))
    assert segments == [
        Segment(0, 1, "你好。", "zh"),
        Segment(1, 2, "天空是蓝色的", "zh"),
    ]


@pytest.mark.parametrize("steps", [0, 1, 4])
def test_cancelling_stops_at_the_next_step(scripted, steps):
    whisper, model = scripted(says(" One two three four five six."))
    with pytest.raises(CancelledError):
        next(whisper.transcribe(syllables(2), Recording(), cancelled=lambda: model.steps >= steps))
    assert (model.steps, len(model.windows)) == (steps, min(steps, 1))


@pytest.mark.parametrize(
    ("words", "repeated"),
    [([], 0), ([1, 1, 1], 0), ([5, 1, 1, 1, 1], 3), ([1, 2, 3, 1, 2], 0), ([9, 1, 2, 3, 1, 2, 3, 1], 4)],
)
def test_repeating_tail(words, repeated):
    assert repeating_tail(words) == repeated


def test_a_pause_is_preferred_to_a_gap_inside_a_word():
    samples = syllables(4, pause_at=3)
    samples[16000:17280] = 0
    assert quietest(samples, 0, len(samples)) / 16000 == pytest.approx(3, abs=0.1)
