import random
from collections import Counter

from tutti_runtime.engine.sample_spec import IdCounts


def test_counts_and_their_arrays_follow_a_counter():
    """Talkers that were written for the release change their `history` as a dict."""
    pick = random.Random(1)
    counts, expected = IdCounts([7, 3, 7]), Counter({7: 1, 3: 1})
    for _ in range(200):
        added, given, removed = (pick.randrange(40) for _ in range(3))
        counts.add(added)
        expected[added] += 1
        counts.update({given: 1})
        expected[given] = 1
        assert counts.pop(removed, None) == expected.pop(removed, None)
        assert dict(zip(*counts.arrays(), strict=True)) == dict(counts) == expected
