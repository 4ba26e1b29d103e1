"""After some faults a card fails all further work, and only a new process can use it again."""

from unittest import mock

import pytest
import torch

from tests.support.fake_accelerator import Card


@pytest.mark.parametrize(
    ("error", "lost"),
    [(None, False), (torch.OutOfMemoryError(), False), (RuntimeError("illegal memory access"), True)],
)
def test_a_back_end_is_lost_if_any_of_its_cards_fails_a_trivial_operation(error, lost):
    first, second = Card(), Card(name="card:1")
    first.further_parts = [second]
    with mock.patch.object(second, "zeros", side_effect=error):
        assert first.is_lost() == lost
