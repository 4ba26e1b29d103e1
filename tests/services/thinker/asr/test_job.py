"""Which windows are tried and which results are accepted, with a scripted model and the real VAD."""

import copy
from dataclasses import dataclass, field

import numpy as np
import pytest
import torch

from tests.support.clips import question
from tutti.v1.prompt_pb2 import Recording
from tutti_runtime.media.audio import decode_audio
from tutti_runtime.media.cancel import CancelledError
from tutti_thinker.asr.window import repeating_tail

UNTIL_THE_PAUSE = pytest.approx(25.5, abs=0.45)


@dataclass
class Script:
    """What the model makes of one window. It is also the decoder's state."""

    text: str
    logit: float = 50
    language_logit: float = 50
    # The share of the window that the text is spread over.
    covers: float = 1
    # If it is not that of the other windows.
    language: str = ""
    length: int = 0
    fed: list = field(default_factory=list)

    def branched(self, beams):
        return copy.copy(self)

    def hearing(self, counts):
        return Script("", language=self.language)

    def follow(self, parents):
        pass


class Scripted:
    max_tokens = 448

    def __init__(self, tokenizer, scripts, language, condensed):
        self.tokenizer, self.scripts, self.language = tokenizer, iter(scripts), language
        self.decoder = self.encoder = self
        self.condensed = condensed
        # The seconds of each window that are encoded row by row, and how many texts each step had.
        self.windows, self.batches = [], []
        self.states = []
        self.steps = self.beam_steps = 0

    def __call__(self, features, cancelled, rows):
        self.windows.append(features.shape[1] / 100)
        return torch.zeros(len(rows.counts) if rows else features.shape[1] // 2)

    def start(self, encoded, *options):
        self.states.append(copy.copy(next(self.scripts)))
        return self.states[-1]

    def logits_after(self, state, token):
        tokenizer, logits = self.tokenizer, torch.zeros(51865)
        state.fed, state.length = [*state.fed[: state.length], token], state.length + 1
        if token == tokenizer.start:
            logits[tokenizer.languages[state.language or self.language]] = state.language_logit
        elif tokenizer.no_timestamps in state.fed:
            written = state.fed[::-1].index(tokenizer.no_timestamps)
            logits[[*tokenizer._encode(state.text)[written:], tokenizer.end][0]] = state.logit
        return logits

    def feed_together(self, feeds):
        self.steps += 1
        self.batches.append(len(feeds))
        return [torch.stack([self.logits_after(x.state, y) for y in x.tokens])[-x.wanted :] for x in feeds]

    def step(self, state, tokens):
        self.beam_steps += 1
        return self.logits_after(state, tokens[0]).repeat(len(tokens), 1)

    def attention(self, state, tokens, encoded, heads, earlier):
        count = earlier + len(tokens)
        rows = (torch.arange(len(encoded)) / len(encoded) / state.covers * (count - 4)).long() + 3
        return torch.nn.functional.one_hot(rows.clamp(max=count - 1), count).T[None].float()


@pytest.fixture
def scripted(whisper):
    def make(*scripts, language="en", is_exact=False):
        made = copy.copy(whisper)
        made._model = Scripted(whisper.tokenizer, scripts, language, whisper._model.encoder.condensed)
        made.is_exact = is_exact
        return made, made._model

    return make


def talk(seconds, pause_at=None):
    sentence = decode_audio(question("What is the capital of France?"))[1600:-3200]
    samples = np.resize(sentence, int(seconds * 16000))
    if pause_at:
        samples[int((pause_at - 0.4) * 16000) : int((pause_at + 0.4) * 16000)] = 0
    return samples


def counting(first, count):
    return "".join(f" {number}" for number in range(first, first + count))


def texts(segments):
    return [segment.text for segment in segments]


@pytest.mark.parametrize(("seconds", "window"), [(1, 1.74), (6, 6.5), (27, 27.5)])
def test_one_pass_on_the_smallest_window_that_fits(scripted, seconds, window):
    whisper, model = scripted(Script(counting(0, 20)))
    assert texts(whisper.transcribe(talk(seconds), Recording())) == [counting(0, 20).strip()]
    assert (model.windows, model.beam_steps) == ([window], 0)


@pytest.mark.parametrize(
    "short",
    [
        Script(" Who is it? Who is it?"),
        Script(" Mumble.", logit=8),
        Script(" Hallo, du da.", language_logit=2),
    ],
    ids=["repeats", "unsure of the words", "unsure of the language"],
)
def test_a_poor_result_on_a_short_window_is_retried_on_the_full_one(scripted, short):
    whisper, model = scripted(short, Script(" Hello."))
    assert texts(whisper.transcribe(talk(2), Recording())) == ["Hello."]
    assert model.windows == [2.5, 30]


@pytest.mark.parametrize(
    ("language", "seconds", "windows"), [("en", 2, [2.5]), ("es", 2, [2.5, 30]), ("en", 31, [30, 30])]
)
def test_full_precision_condenses_only_a_short_recording_in_english(scripted, language, seconds, windows):
    whisper, model = scripted(*[Script(counting(0, 40))] * 2, language=language, is_exact=True)
    assert list(whisper.transcribe(talk(seconds), Recording()))
    assert model.windows == windows


def test_a_slightly_unsure_result_gets_a_beam_search_on_its_short_window(scripted):
    whisper, model = scripted(Script(" Five more to go.", logit=11.7))
    [segment] = whisper.transcribe(talk(2), Recording())
    assert -0.4 < segment.avg_logprob < -0.3
    assert (segment.text, model.windows, bool(model.beam_steps)) == ("Five more to go.", [2.5], True)


def test_a_recording_that_continues_another_keeps_its_language_and_starts_with_a_space(scripted):
    whisper, model = scripted(Script(" Hola.", language_logit=2))
    [segment] = whisper.transcribe(talk(2), Recording(previous_language="es"))
    assert (segment.text, segment.language, model.windows) == (" Hola.", "es", [2.5])


def test_a_growing_recording_is_settled_where_the_whole_one_is_cut(scripted):
    whisper, model = scripted(Script(" One two."), Script(counting(0, 40)))
    samples = talk(31, pause_at=25)
    early, late = whisper.partial(samples[:48_000], Recording()), whisper.partial(samples, Recording())
    assert (early.text, early.settled_ms) == ("One two.", 0)
    assert (late.text, late.language, model.windows) == (
        counting(0, 40).strip(),
        "en",
        [3.5, UNTIL_THE_PAUSE],
    )
    assert late.settled_ms == pytest.approx(25_000, abs=450)
    assert not whisper.partial(np.zeros(48_000, np.float32), Recording()).text


@pytest.mark.parametrize(("text", "has_beams"), [("Five.", False), ("Five more to go.", True)])
def test_unsure_words_are_kept_if_the_vad_hears_speech(scripted, text, has_beams):
    whisper, model = scripted(*[Script(f" {text}", logit=8)] * 2)
    [segment] = whisper.transcribe(talk(1), Recording())
    assert segment.text == text
    assert segment.avg_logprob < -2
    assert bool(model.beam_steps) == has_beams


def test_a_speaker_may_repeat_a_phrase(scripted):
    whisper, _ = scripted(*[Script(" Who is it? Who is it?")] * 2)
    assert texts(whisper.transcribe(talk(2), Recording())) == ["Who is it? Who is it?"]


def test_an_endless_loop_is_cut_to_one_repetition(scripted):
    whisper, _ = scripted(*[Script(" Well," + " who is it?" * 100)] * 2)
    [segment] = whisper.transcribe(talk(1), Recording())
    assert (segment.text, segment.temperature) == ("Well, who is it?", 0.8)


def test_windows_meet_in_a_pause_and_are_transcribed_only_when_asked_for(scripted):
    whisper, model = scripted(Script(counting(0, 40)), Script(counting(40, 10)))
    segments = whisper.transcribe(talk(31, pause_at=25), Recording())
    assert (next(segments).text, model.windows) == (counting(0, 40).strip(), [UNTIL_THE_PAUSE])
    [second] = segments
    assert (second.text, len(model.windows)) == (counting(40, 10), 2)
    assert second.seek == pytest.approx(2500, abs=45)


def test_the_windows_after_the_first_share_their_steps(scripted):
    said = [counting(0, 40), counting(40, 45), counting(0, 40), counting(40, 50)]
    whisper, model = scripted(*map(Script, said))
    heard = texts(whisper.transcribe(np.tile(talk(25.5, pause_at=25), 4), Recording(language="en")))
    assert heard == [said[0].strip(), *said[1:]]
    assert [model.batches.count(size) for size in (3, 2)] == [41, 5]


def test_a_window_is_decoded_again_if_its_language_follows_one_that_changed_in_its_batch(scripted):
    unclear = Script(counting(0, 40), language_logit=2, language="de")
    scripts = Script(counting(0, 40)), Script(counting(0, 40), language="de"), unclear, unclear
    whisper, model = scripted(*scripts)
    segments = whisper.transcribe(np.tile(talk(25.5, pause_at=25), 3), Recording())
    assert [segment.language for segment in segments] == ["en", "de", "de"]
    assert whisper.tokenizer.languages["de"] in model.states[2].fed


def test_cancelling_stops_a_batch_at_its_next_step(scripted):
    whisper, model = scripted(*[Script(counting(0, 40))] * 3)
    samples = np.tile(talk(25.5, pause_at=25), 3)
    with pytest.raises(CancelledError):
        list(whisper.transcribe(samples, Recording(language="en"), lambda: model.batches.count(2) >= 3))
    assert model.batches.count(2) == 3


def test_a_window_whose_text_leaves_out_speech_is_heard_again_in_two_parts(scripted):
    first, second = counting(0, 20), counting(20, 20)
    whisper, _ = scripted(Script(first, covers=0.5), Script(first), Script(second))
    one, two = whisper.transcribe(talk(25, pause_at=12.2), Recording())
    assert (one.text, two.text) == (first.strip(), second)
    assert two.seek == pytest.approx(1220, abs=45)


def test_chinese_is_detected_and_gets_no_spaces(scripted):
    whisper, model = scripted(*[Script("你好。天空是蓝色的")] * 2, language="zh")
    segments = list(whisper.transcribe(talk(2), Recording(word_timestamps=True)))
    assert [(x.text, x.language) for x in segments] == [("你好。", "zh"), ("天空是蓝色的", "zh")]
    assert model.windows == [2.5]
    assert len(segments[1].words) >= 4
    assert "".join(word.word for word in segments[1].words) == "天空是蓝色的"


@pytest.mark.parametrize("steps", [0, 1, 4])
def test_cancelling_stops_at_the_next_step(scripted, steps):
    whisper, model = scripted(Script(" One two three four five six."))
    with pytest.raises(CancelledError):
        next(whisper.transcribe(talk(2), Recording(), cancelled=lambda: model.steps >= steps))
    assert (model.steps, len(model.windows)) == (steps, min(steps, 1))


@pytest.mark.parametrize(
    ("words", "repeated"),
    [([], 0), ([1, 1, 1], 0), ([5, 1, 1, 1, 1], 3), ([1, 2, 3, 1, 2], 0), ([9, 1, 2, 3, 1, 2, 3, 1], 4)],
)
def test_repeating_tail(words, repeated):
    assert repeating_tail(words) == repeated
