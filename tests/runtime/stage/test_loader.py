import gc
import weakref

import pytest

from tutti_runtime.stage.loader import Loader


class Weights:
    def __init__(self):
        self.cycle = self


@pytest.mark.parametrize("fails", [False, True])
async def test_what_a_load_left_behind_is_freed(fails):
    """The objects of a load are frozen, and the collector would never free those."""
    left, thresholds = [], gc.get_threshold()

    def load():
        left.append(weakref.ref(Weights()))
        if fails:
            raise MemoryError

    try:
        await Loader(load).wait()
    except MemoryError:
        assert fails
    gc.collect()
    gc.unfreeze()
    assert left[0]() is None and gc.get_threshold() == thresholds
