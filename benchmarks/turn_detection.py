"""How soon Realtime's turn detection ends a person's turn, how often too soon, and what interrupts a reply.

Times are in the sound's own time, so no server runs, and the result does not depend on the machine. The
recordings are single sentences among Asterisk's prompts, in five languages, or else the files that are given.
"""

import argparse
import functools
import re
from pathlib import Path

import av
import numpy as np

from tests.support import asterisk, smart_turn
from tutti.sound import BYTES_PER_MS, SAMPLE_RATE
from tutti_gateway.api.realtime.audio.formats import Resampler
from tutti_gateway.api.realtime.audio.voice_activity import WINDOW_MS
from tutti_gateway.api.realtime.turns.input_buffer import InputAudioBuffer, SpeechStarted, SpeechStopped
from tutti_gateway.api.realtime.turns.turn_model import TurnModel
from tutti_gateway.api.schemas.realtime import TurnDetection

RULES = {
    "server_vad": TurnDetection(),
    **{
        f"semantic_vad, {x}": TurnDetection(type="semantic_vad", eagerness=x) for x in ("high", "auto", "low")
    },
}
HESITATION_MS = 800
PER_MS = SAMPLE_RATE // 1000
MUSIC = ("macroform-cold_day", "macroform-robot_dity", "manolo_camp-morning_coffee", "reno_project-system")


def pcm_of(samples):
    return Resampler(asterisk.RATE, SAMPLE_RATE).convert(
        (samples.clip(-1, 1) * 32767).astype("<i2").tobytes()
    )


def read(path):
    resampler = av.AudioResampler("s16", "mono", SAMPLE_RATE)
    with av.open(path) as file:
        return b"".join(
            x.to_ndarray().tobytes() for frame in file.decode(audio=0) for x in resampler.resample(frame)
        )


def sentences(count):
    """From each language, prompts that are one sentence of 5 to 14 words. They are spread over its list."""
    for language in asterisk.LANGUAGES:
        texts = asterisk.transcripts(language)
        names = [
            name for name, text in sorted(texts.items()) if re.fullmatch(r"(?:[\w',-]+ ){4,13}\w+\.", text)
        ]
        for name in names[:: max(len(names) // count, 1)][:count]:
            yield pcm_of(asterisk.prompt(name, language)[1])


def hiss(ms):
    return np.random.default_rng(0).normal(0, 20, ms * PER_MS).astype("<i2").tobytes()


def loud_samples(pcm):
    return np.flatnonzero(np.abs(np.frombuffer(pcm, "<i2").astype(int)) > 327)


def hesitant(pcm):
    """With a silence put in at the quietest 40 ms of the sentence's middle third."""
    first, last = loud_samples(pcm)[[0, -1]]
    start, width = first + (last - first) // 3, 40 * PER_MS
    energy = np.cumsum(np.frombuffer(pcm, "<i2")[start : last - (last - first) // 3].astype(float) ** 2)
    at = 2 * (start + np.argmin(energy[width:] - energy[:-width]) + width // 2)
    return pcm[:at] + hiss(HESITATION_MS) + pcm[at:]


def marks(pcm, buffer, during_reply=False):
    """Each mark, with the time in `pcm` at which it comes."""
    step = WINDOW_MS * BYTES_PER_MS
    for at in range(0, len(pcm), step):
        for mark in buffer.add(pcm[at : at + step], during_reply):
            yield mark, (at + step) / BYTES_PER_MS


def end_of_turn(pcm, rule, judge):
    """From the last word to the end of its turn, and whether the sentence was cut into several turns."""
    pcm = hiss(320) + pcm
    last_word, buffer, ends = loud_samples(pcm)[-1] / PER_MS, InputAudioBuffer(rule, judge), []
    for mark, ms in marks(pcm + hiss(4500), buffer):
        ends += [ms] if isinstance(mark, SpeechStopped) else []
        if ms > len(pcm) / BYTES_PER_MS and not buffer.has_turn:
            break
    return ends[-1] - last_word, len(ends) > 1


def report_ends(recordings):
    model = TurnModel(str(smart_turn.model_file()))
    model.prepare()
    cached = functools.cache(model.probability)
    print(f"{len(recordings)} recordings\n")
    print(f"| Turn detection | Median | 95th percentile | Cut short | Cut at a pause of {HESITATION_MS} ms |")
    print("| --- | --- | --- | --- | --- |")
    for name, rule in RULES.items():
        run = functools.partial(end_of_turn, rule=rule, judge=lambda pcm: cached(bytes(pcm)))
        delays, cuts = zip(*map(run, recordings), strict=True)
        median, slow = np.percentile(delays, (50, 95))
        hesitations = sum(run(hesitant(pcm))[1] for pcm in recordings)
        print(f"| {name} | {median:.0f} ms | {slow:.0f} ms | {sum(cuts)} | {hesitations} |")


def starts(pcm, during_reply):
    found = marks(pcm, InputAudioBuffer(TurnDetection()), during_reply)
    return (ms for mark, ms in found if isinstance(mark, SpeechStarted))


def report_interruptions(recordings, seconds):
    """Music is most like speech where it sets in, so it is cut into short clips."""
    pieces, size = (pcm_of(asterisk.music(seconds, name=name)) for name in MUSIC), 2000 * BYTES_PER_MS
    tunes = [hiss(320) + pcm[at : at + size] for pcm in pieces for at in range(0, len(pcm), size)]
    print(f"\n| While | Turns in {len(tunes)} clips of music | From the first word to the turn's start |")
    print("| --- | --- | --- |")
    for name, during_reply in (("no reply plays", False), ("a reply plays", True)):
        false = sum(1 for tune in tunes for _ in starts(tune, during_reply))
        delays = [next(starts(pcm, during_reply)) - loud_samples(pcm)[0] / PER_MS for pcm in recordings]
        print(f"| {name} | {false} | {np.median(delays):.0f} ms |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path, help="recordings of one turn each")
    parser.add_argument("--sentences", type=int, default=12, help="from each language")
    parser.add_argument("--music-seconds", type=int, default=120, help="from each of four pieces")
    args = parser.parse_args()
    recordings = [*map(read, args.files)] or [*sentences(args.sentences)]
    report_ends(recordings)
    if args.music_seconds:
        report_interruptions(recordings, args.music_seconds)


if __name__ == "__main__":
    main()
