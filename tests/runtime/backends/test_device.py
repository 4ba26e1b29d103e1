import pytest

from tutti.memory import host_memory
from tutti.settings import ComputeSettings
from tutti_runtime.backends import device

GIB = 1 << 30


@pytest.mark.parametrize(
    ("free", "mapped", "wanted"), [(22, 0, 11), (22, 18, 2), (22, 22, 0.5), (0.5, 3, 0.25), (90, 18, 17)]
)
def test_the_kv_cache_leaves_room_for_mapped_weights(monkeypatch, free, mapped, wanted):
    monkeypatch.setattr(host_memory, "available", lambda: (int(free * GIB), mapped * GIB))
    assert device.Device("cpu", ComputeSettings(threads=1)).cache_budget(17 * GIB, GIB) == wanted * GIB
