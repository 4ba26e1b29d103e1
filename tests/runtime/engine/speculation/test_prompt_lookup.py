import random

import pytest

from tutti.speculative_config import SpeculativeConfig
from tutti_runtime.engine.scheduler import Sequence
from tutti_runtime.engine.speculation.prompt_lookup import PromptLookup


def drafted(lookup, sequence, count=3):
    lookup.chances(sequence, count)
    lookup.draft({sequence: (count, None)})
    return sequence.draft


@pytest.mark.parametrize(
    ("keys", "shortest", "draft"),
    [
        ([1, 2, 3, 4, 5, 9, 2, 6, 1, 2], 1, [3, 4, 5]),
        ([2, 3, 4, 5, 2, 6, 7, 8, 2], 1, [6, 7, 8]),
        ([2, 3, 4, 5, 2], 2, []),
        ([1, 2, 3], 1, []),
        ([1, 2, 1, 2], 1, [1, 2, 1]),
        ([0xD800, 200_000, -5, 4, 0xD800], 1, [200_000]),
    ],
    ids=["longest", "latest", "too short", "no match", "cycle", "media"],
)
def test_the_draft_is_what_followed_the_match(keys, shortest, draft):
    sequence = Sequence()
    sequence.keys = keys
    assert drafted(PromptLookup(SpeculativeConfig(prompt_lookup_min=shortest)), sequence) == draft


def test_after_an_edit_it_resumes_the_copy_and_not_the_latest_match():
    lookup, sequence = PromptLookup(SpeculativeConfig()), Sequence()
    sequence.keys = [*range(30), 11, 50, 51, 52]
    for token in [*range(10), 99, 11]:
        sequence.keys.append(token)
        draft = drafted(lookup, sequence)
    assert draft == [12, 13, 14]


def test_it_stops_while_its_guesses_are_wrong_and_returns_when_they_are_right():
    lookup, sequence, noise = PromptLookup(SpeculativeConfig()), Sequence(), random.Random(0)

    def lengths(tokens):
        return [sequence.keys.append(token) or len(lookup.chances(sequence, 7)) for token in tokens]

    assert sum(lengths(noise.choices(range(50), k=300))[-100:]) < 10
    assert lengths(sequence.keys[:40])[-10:] == [7] * 10
