"""Natural prompts for a load test."""

import itertools
import random
from collections.abc import Iterator

_PEOPLE = "sister teacher neighbour uncle friend daughter doctor cousin father student colleague aunt"
_TOPICS = (
    "rivers volcanoes bees bridges clouds libraries trains whales deserts clocks glaciers comets forests "
    "lighthouses magnets maps owls pianos rainbows tides tunnels vaccines windmills wolves"
)
THINGS = _TOPICS.split()
_TIMES = ("last night", "this morning", "at lunch", "on Sunday", "on the bus", "after school", "yesterday")


def natural_prompts(seed: int) -> Iterator[str]:
    """About 32 tokens each. Their first words differ, so only the chat template hits the prefix cache."""
    choices = list(itertools.product(_PEOPLE.split(), THINGS, _TIMES))
    random.Random(seed).shuffle(choices)
    for person, thing, when in itertools.cycle(choices):
        yield (
            f"My {person} asked about {thing} {when}, and I could not give a good answer. "
            "Please explain the most important facts in plain words for a curious beginner."
        )
