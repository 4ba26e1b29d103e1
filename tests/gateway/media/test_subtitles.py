import itertools
import random

import pytest

from tutti.v1.prompt_pb2 import Segment, Word
from tutti_gateway.media.subtitles import LINE_COLUMNS, MAX_CUE_SECONDS, columns, cues, subtitles


def spoken(pieces, start=0.0, pace=0.3):
    """A number among the pieces is a pause."""
    words = []
    for piece in pieces:
        if isinstance(piece, str):
            words.append(Word(word=piece, start_seconds=start, end_seconds=start + pace))
        start += pace if isinstance(piece, str) else piece
    return Segment(text="".join(word.word for word in words), words=words)


def english(text):
    return [f" {word}" for word in text.split()]


def test_cuts_fall_at_sentences_then_at_clauses_and_never_after_a_title():
    text = (
        "We are sure that one war is enough. When the rain had stopped and the road was dry again, "
        "we walked down to the harbour to meet Mr. Brown and his two daughters."
    )
    assert [cue.lines for cue in cues([spoken(english(text))])] == [
        ["We are sure that one war is enough."],
        ["When the rain had stopped", "and the road was dry again,"],
        ["we walked down to the harbour to", "meet Mr. Brown and his two daughters."],
    ]


def test_no_cue_stays_up_through_a_pause_and_a_brief_one_is_held():
    found = cues([spoken([" well", 3, " I", " think", " so"], start=7)], seconds=11.25)
    assert [cue.lines for cue in found] == [["well"], ["I think so"]]
    assert [time for cue in found for time in cue[:2]] == pytest.approx([7, 8, 10.3, 11.25])


def test_chinese_has_half_as_many_characters_and_no_line_begins_with_a_mark():
    text = "今天的天气非常好，我们打算一起去公园散步，然后再到河边的小饭馆吃午饭，下午回家休息。你要不要来？"
    lines = [line for cue in cues([spoken(text, pace=0.2)]) for line in cue.lines]
    assert "".join(lines) == text
    assert all(len(line) <= 21 and line[-1] in "，。？" for line in lines)


@pytest.mark.parametrize("seed", range(20))
def test_any_transcript_keeps_its_text_within_the_limits(seed):
    rng = random.Random(seed)
    pieces = [" a", " word", " lengthy,", " stop.", "汉字", "。", " " + "x" * 99, "ก้" * 50, " ", 0.4, 2]
    segment = spoken(rng.choices(pieces, k=200), pace=rng.choice([0.05, 0.3, 2, 9]))
    found = cues([segment])
    shown = "".join(line for cue in found for line in cue.lines)
    assert shown.replace(" ", "") == segment.text.replace(" ", "")
    for cue in found:
        assert 0 < cue.end - cue.start <= MAX_CUE_SECONDS + 1e-6
        assert len(cue.lines) <= 2 and all(0 < columns(line) <= LINE_COLUMNS for line in cue.lines)
    assert all(before.end <= after.start for before, after in itertools.pairwise(found))


def test_a_segment_without_word_times_shares_its_time_out():
    found = cues([Segment(start_seconds=10, end_seconds=30, text=" some more words" * 20)])
    assert len(found) >= 4
    assert (found[0].start, found[-1].end) == pytest.approx((10, 30))


def test_the_two_formats():
    segments = [Segment(text=" "), Segment(start_seconds=59.9996, end_seconds=3661.5, text=" a <\n\nb --> &")]
    assert subtitles(segments, "srt") == "1\n00:01:00,000 --> 01:01:01,500\na < b --> &\n\n"
    assert subtitles(segments, "vtt") == "WEBVTT\n\n00:01:00.000 --> 01:01:01.500\na &lt; b --&gt; &amp;\n\n"
    assert (subtitles([], "srt"), subtitles([], "vtt")) == ("", "WEBVTT\n\n")


def test_a_full_line_with_a_space_after_it():
    (cue,) = cues([Segment(text=f" {'a' * 42} ", end_seconds=2)])
    assert cue.lines == ["a" * 42]
