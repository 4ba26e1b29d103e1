"""Whisper's transcripts, on real weights."""

import re
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import jiwer
import numpy as np
import pytest

from tests.support.clips import encode, question, spoken
from tutti.errors import InvalidRequestError
from tutti.v1.prompt_pb2 import Recording
from tutti_runtime.media.audio import decode_audio

QUESTION = "What is the capital of France?"
STORY = """
The old keeper climbed the stairs every evening to light the great lamp. He had lived on the island for most
of his life, and he knew each rock by name. In winter the storms were so strong that no boat could reach him
for weeks. He spent those days reading books and writing letters to his daughter. One morning he found a
small dog asleep beside the door. Nobody could explain how it had crossed the water. He gave it some bread
and a warm place near the fire. From that day on they walked along the beach together, looking for shells
and pieces of wood. When spring arrived, a fishing boat brought news from the village. A family had lost
their pet during the worst night of the year. The keeper was sad, but he put on his best coat and carried
the animal home. The children were so happy that they asked him to stay for dinner. They talked until the
moon was high above the hills. After that he visited them every Sunday, and he was never lonely again. Many
years later the youngest girl became a teacher in the city. She often told her students about the kind man
who lived by the sea. Some of them did not believe the story, so she took them to see the tower. The lamp
was still burning, and a new keeper was waiting at the gate. He showed them the room at the top, where the
windows look out in every direction. On the wall there was a picture of an old man and his little friend.
""".replace("\n", " ")


def text_of(segments):
    return "".join(segment.text for segment in segments)


def words(text):
    return " ".join(re.findall(r"\w+", text.lower()))


@pytest.mark.parametrize(
    ("container", "rate", "channels"),
    [
        ("wav", 8000, 1),
        ("mp3", 44100, 2),
        ("flac", 96000, 6),
        ("ogg", 24000, 1),
        ("m4a", 32000, 2),
        ("webm", 48000, 2),
    ],
)
def test_every_container_gives_the_same_transcript(whisper, container, rate, channels):
    samples = decode_audio(encode(*spoken(QUESTION), container, to_rate=rate, channels=channels))
    [segment] = whisper.transcribe(samples, Recording())
    assert (segment.text, segment.language) == (QUESTION, "en")
    assert segment.start_seconds < 0.3 > len(samples) / 16000 - segment.end_seconds >= 0


@pytest.mark.slow
def test_a_long_recording_loses_and_repeats_no_word(whisper):
    samples = decode_audio(question(STORY))
    seconds = len(samples) / 16000
    segments = list(whisper.transcribe(samples, Recording(timestamps=True)))
    errors = jiwer.process_words(words(STORY), words(text_of(segments)))
    assert seconds > 70
    assert (errors.deletions, errors.insertions) == (0, 0)
    assert errors.substitutions <= 2
    assert len(segments) >= 15
    assert all(x.start_seconds < x.end_seconds <= y.start_seconds for x, y in pairwise(segments))
    assert seconds - 1 < segments[-1].end_seconds <= seconds + 0.001


def test_a_very_short_clip(whisper):
    assert words(text_of(whisper.transcribe(decode_audio(question("Yes.")), Recording()))) == "yes"


def test_a_quiet_recording(whisper):
    assert text_of(whisper.transcribe(decode_audio(question(QUESTION)) / 100, Recording())) == QUESTION


def test_speech_after_a_silent_window_has_its_time_and_no_leading_space(whisper):
    samples = np.concatenate([np.zeros(31 * 16000, np.float32), decode_audio(question(QUESTION))])
    [segment] = whisper.transcribe(samples, Recording())
    assert segment.text == QUESTION
    assert 31 - 0.1 < segment.start_seconds < 31.3


HISS = np.random.default_rng(0).normal(scale=0.02, size=48000)


@pytest.mark.parametrize(
    "samples",
    [[], [0.5], np.zeros(48000), HISS, HISS * (np.arange(48000) // 8000 % 2)],
    ids=["nothing", "one sample", "silence", "hiss", "bursts of hiss"],
)
def test_no_words_are_hallucinated(whisper, samples):
    assert list(whisper.transcribe(np.asarray(samples, np.float32), Recording())) == []


def test_a_prompt_spells_a_name(whisper):
    samples = decode_audio(question("Please call Catherine tomorrow."))
    assert "Kathryn" in text_of(whisper.transcribe(samples, Recording(prompt="My sister is called Kathryn.")))


def test_a_prompt_cannot_inject_special_tokens_or_overflow(whisper):
    tokenizer = whisper.tokenizer
    prompt = "<|endoftext|><|translate|><|0.00|> 猫"
    _, *tokens = tokenizer.prompt_tokens(prompt)
    assert max(tokens) < tokenizer.end
    assert tokenizer.text(tokens) == f" {prompt}"
    assert len(tokenizer.prompt_tokens("word " * 100_000)) == 224


def test_sampling_follows_the_seed_also_on_threads(whisper, backend):
    samples = decode_audio(question("Yes."))

    def transcribe(seed):
        return text_of(whisper.transcribe(samples, Recording(language="en", temperature=1.5, seed=seed)))

    with ThreadPoolExecutor(3, initializer=backend.enter_thread) as pool:
        first, again, other = pool.map(transcribe, [1, 1, 2])
    assert first == again != other


@pytest.mark.parametrize(
    ("given", "code"),
    [("", ""), ("en", "en"), ("en-US", "en"), ("zh_Hans", "zh"), (" German ", "de"), ("nb-NO", "no")],
)
def test_names_of_languages(whisper, given, code):
    assert whisper.tokenizer.language_code(given) == code


@pytest.mark.parametrize("given", ["klingon", "translate", "-", "yue"])
def test_an_unknown_language_is_refused(whisper, given):
    with pytest.raises(InvalidRequestError, match=given) as caught:
        whisper.tokenizer.language_code(given)
    assert caught.value.param == "language"
