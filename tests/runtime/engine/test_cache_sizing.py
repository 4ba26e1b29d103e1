"""A card's cache takes what the weights and the largest step leave of the stage's share."""

import pytest
import torch

from tests.support.engines import LocalThinker
from tests.support.fake_accelerator import Card
from tests.support.golden import CASE, MINIMIND
from tutti.errors import SetupError

MB = 1_000_000


def cache_bytes(card):
    thinker = LocalThinker(MINIMIND, card)
    decoder = thinker.family.decoder
    values = 2 * len(decoder.stretches[0].blocks) * decoder.config.kv_heads * decoder.config.head_dim
    assert thinker.answer(CASE["prompt_ids"]).tokens == CASE["text_ids"]
    return (thinker.engine.load().blocks_total + 1) * card.block_size * (values + decoder.kept_width) * 4


@pytest.mark.parametrize(
    ("memory", "room"),
    [
        ({"held": 3 * MB}, 6 * MB),
        ({"held": 3 * MB, "peak": MB}, 4 * MB),
        ({"held": 3 * MB, "peak": MB, "gpu_memory_utilization": 0.6}, MB),
        ({"held": 3 * MB, "peak": MB, "by_others": 3 * MB}, 2 * MB),
    ],
)
def test_the_cache_stays_within_the_share(memory, room):
    assert 0.85 * room < cache_bytes(Card(10 * MB, **memory)) <= 0.9 * room


def test_a_stage_that_loads_at_first_use_takes_only_the_share_that_it_is_given():
    roomy = cache_bytes(Card(100 * MB))
    assert cache_bytes(Card(100 * MB, background=True)) < roomy / 10
    assert cache_bytes(Card(100 * MB, background=True, gpu_memory_utilization=0.9)) == roomy


def test_the_fullest_card_decides():
    first, second = Card(10 * MB), Card(10 * MB, held=7 * MB, peak=MB)
    first.further_parts = [second]
    with pytest.raises(SetupError, match="room for 0 tokens"):
        LocalThinker(MINIMIND, first)


def test_the_profiled_step_is_a_full_one():
    class Watching(Card):
        def attend(self, q, kv, plan):
            seen.add((len(q), len(plan.lengths)))
            return super().attend(q, kv, plan)

    seen = set()
    LocalThinker(MINIMIND, Watching(max_num_seqs=4, max_num_batched_tokens=100))
    assert seen == {(100, 4)}


def test_a_step_that_does_not_fit_names_the_remedy():
    class Full(Card):
        def swiglu(self, gate_up):
            raise torch.OutOfMemoryError

    with pytest.raises(SetupError, match="Lower --max-num-batched-tokens"):
        LocalThinker(MINIMIND, Full())


@pytest.mark.parametrize("name", ["card:2", "card:-1", "card:x"])
def test_a_card_that_is_not_there_lists_those_that_are(name):
    with pytest.raises(SetupError, match="Choose from: card:0, card:1"):
        Card(name=name)
