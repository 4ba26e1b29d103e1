import sys

import pytest


@pytest.fixture(autouse=True)
def as_in_a_new_process():
    """In the simulator's process, each test may make the ATB context on a card of its choice."""
    yield
    if chip := sys.modules.get("torch_npu.chip"):
        chip.atb.card = None
