import random
from collections import Counter

from tutti_runtime.engine.sample_spec import IdCounts


def test_the_arrays_of_counts_follow_a_counter_as_they_grow():
    pick, prompt = random.Random(1), [7, 3, 7]
    counts, seen, expected = IdCounts(prompt), IdCounts(prompt), Counter({7: 1, 3: 1})
    for token in (pick.randrange(40) for _ in range(200)):
        counts.add(token)
        seen.add(token, once=True)
        expected[token] += 1
        assert dict(zip(*counts.arrays(), strict=True)) == dict(counts) == expected
    assert dict(seen) == dict.fromkeys(expected, 1)
