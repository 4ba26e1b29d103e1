"""The thinker's side of a live turn, with a scripted transcriber."""

import asyncio

import pytest

from tutti.errors import UnavailableError
from tutti.settings import ComputeSettings
from tutti.v1.thinker_pb2 import LiveSound, LiveStart, PartialTranscript
from tutti_runtime.backends import select_backend
from tutti_thinker.media.workers import Workers
from tutti_thinker.prompt.live_turn import LiveTurn

SECOND = bytes(48_000)


class Settling:
    """It settles 20 s of any sound that is longer."""

    async def partial(self, samples, options, cancelled):
        return PartialTranscript(text=" word", settled_ms=20_000 * (len(samples) > 20 * 16_000))


def turn_of(transcriber, draining):
    workers = Workers(select_backend(ComputeSettings(device="cpu")))
    return LiveTurn(LiveStart(transcription={}), workers, transcriber, None, None, draining)


async def sounds(seconds):
    yield LiveSound(pcm=seconds * SECOND)


async def test_a_drain_does_not_wait_for_a_turn_that_is_far_behind():
    draining = asyncio.Event()
    responses = turn_of(Settling(), draining).responses(sounds(300))
    assert (await anext(responses)).partial.settled_ms == 20_000
    draining.set()
    with pytest.raises(UnavailableError, match="shutting down"):
        await anext(responses)


@pytest.mark.parametrize(
    ("transcriber", "settled", "kept"), [(Settling(), [20_000, 40_000, 60_000, 0], 5), (None, [], 0)]
)
async def test_only_sound_that_is_still_needed_is_kept(transcriber, settled, kept):
    turn = turn_of(transcriber, asyncio.Event())
    *partials, last = [response async for response in turn.responses(sounds(65))]
    assert [x.partial.settled_ms for x in partials] == settled
    assert (len(turn._pcm), last.done.duration_seconds) == (kept * len(SECOND), 65)
