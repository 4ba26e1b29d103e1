"""Changes the speed of a stream of audio and keeps its pitch, with FFmpeg's atempo filter."""

import contextlib
import math
from collections.abc import Iterator
from fractions import Fraction

import av

from tutti.sound import SAMPLE_RATE


class TimeStretch:
    """Takes and gives 16-bit mono frames at 24 kHz."""

    # The filter holds back up to a frame of output, so frames must be short.
    frame_size = 512

    def __init__(self, speed: float) -> None:
        # One filter refuses to go below half speed, and skips samples above double.
        tempos = [speed] if 0.5 <= speed <= 2 else [math.sqrt(speed)] * 2
        self._graph = graph = av.filter.Graph()
        graph.threads = 1
        graph.link_nodes(
            graph.add_abuffer(
                format="s16", sample_rate=SAMPLE_RATE, layout="mono", time_base=Fraction(1, SAMPLE_RATE)
            ),
            *(graph.add("atempo", f"{tempo:.6f}") for tempo in tempos),
            graph.add("abuffersink"),
        ).configure()

    def push(self, frame: av.AudioFrame | None) -> Iterator[av.AudioFrame]:
        """None ends the stream."""
        self._graph.push(frame)
        with contextlib.suppress(av.BlockingIOError, av.EOFError):
            while isinstance(stretched := self._graph.pull(), av.AudioFrame):
                yield stretched
