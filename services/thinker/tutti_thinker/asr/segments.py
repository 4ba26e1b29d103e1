"""Turns one window's tokens into the segments of a transcript."""

import math
import statistics
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, replace

from tutti.v1.prompt_pb2 import Recording, Segment
from tutti_thinker.asr.alignment import UNSPACED_LANGUAGES, TimedWord, sentences, timed_words
from tutti_thinker.asr.model.tokenizer import WhisperTokenizer
from tutti_thinker.asr.speech import Span, Speech
from tutti_thinker.asr.window import DecodingResult
from tutti_thinker.media import SAMPLE_RATE


@dataclass(frozen=True)
class Heard:
    """What Whisper made of one window."""

    span: Span
    language: str
    no_speech_prob: float
    result: DecodingResult
    # Where each token starts, and where the last one ends. Set if timestamps are asked for.
    starts: list[int]


def segments_of(
    heard: Heard, speech: Speech, tokenizer: WhisperTokenizer, request: Recording, is_first: bool
) -> Iterator[Segment]:
    """One for each sentence if timestamps are asked for, or else one for all."""
    result, written = heard.result, "en" if request.translate else heard.language
    text = tokenizer.text(result.tokens)
    if not any(map(str.isalnum, text)):
        return
    utterances = speech.utterances(heard.span) or [speech.sound_in(heard.span) or heard.span]
    if request.timestamps or request.word_timestamps:
        words = timed_words(tokenizer.pieces(result.tokens), heard.starts, utterances, written)
    else:
        words = [TimedWord(text, slice(None), Span(utterances[0].begin, utterances[-1].end))]
    space = "" if is_first or written in UNSPACED_LANGUAGES else " "
    words[0] = replace(words[0], text=space + words[0].text.lstrip())
    for sentence in sentences(words):
        segment = Segment(
            start_seconds=_seconds(sentence[0].span.begin),
            end_seconds=_seconds(sentence[-1].span.end),
            text="".join(word.text for word in sentence),
            token_ids=result.tokens[sentence[0].tokens.start : sentence[-1].tokens.stop],
            avg_logprob=result.avg_logprob,
            no_speech_prob=heard.no_speech_prob,
            compression_ratio=len(text.encode()) / len(zlib.compress(text.encode())),
            temperature=result.temperature,
            seek=heard.span.begin * 100 // SAMPLE_RATE,
            language=heard.language,
        )
        for word in sentence if request.word_timestamps else ():
            segment.words.add(
                word=word.text,
                start_seconds=_seconds(word.span.begin),
                end_seconds=_seconds(word.span.end),
                probability=statistics.fmean(map(math.exp, result.logprobs[word.tokens])),
            )
        yield segment


def _seconds(position: int) -> float:
    return position * 1000 // SAMPLE_RATE / 1000
