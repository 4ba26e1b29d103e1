import pytest

from benchmarks.release import RESOLUTION, are_all_served, most_that_pass, playing_at_once
from tutti.bench.measure import Measurement


def reply(first_audio, seconds=18, **fields):
    return Measurement(first_audio=first_audio, audio_seconds=seconds, **fields)


def test_listeners_who_play_together_without_a_gap_are_served():
    assert are_all_served([reply(0.5), reply(2), reply(4.9)], max_wait=5)


@pytest.mark.parametrize(
    "last",
    [
        reply(5.1),
        reply(1, underruns=1),
        reply(1, error="Lost."),
        reply(0.1, seconds=1),
        Measurement(error="429"),
    ],
    ids=["held in admission", "a gap", "failed", "over before another begins", "refused"],
)
def test_one_listener_who_is_not_served_fails_the_trial(last):
    assert not are_all_served([reply(0.5), reply(2), last], max_wait=5)


def test_replies_that_take_turns_do_not_count_as_playing_at_once():
    assert playing_at_once([reply(0), reply(1), reply(18.5), reply(40)]) == 2


@pytest.mark.parametrize("limit", [0, 1, 7, 8, 9, 16, 45])
def test_the_search_reports_a_count_that_passed_and_is_near_the_limit(limit):
    tried = []
    found = most_that_pass(lambda count: tried.append(count) or count <= limit, first=8)
    assert limit / (1 + 2 * RESOLUTION) <= found <= limit
    assert found in [0, *tried]
    assert len(tried) <= 8
