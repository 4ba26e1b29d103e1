import pytest

from tutti.settings import StageSettings
from tutti.v1.stage_pb2 import StageInfo
from tutti_runtime.stage.host import _unused_flags


@pytest.mark.parametrize(
    ("role", "has_cache", "config", "warns"),
    [
        ("thinker", True, "{}", False),
        ("thinker", False, "{}", True),  # Whisper alone.
        ("talker", True, "{}", True),
        ("talker", True, "none", False),
        ("talker", True, None, False),
    ],
)
def test_a_stage_that_cannot_speculate_says_so(role, has_cache, config, warns):
    unused = _unused_flags(StageSettings(speculative_config=config), StageInfo(role=role), has_cache)
    assert unused == ["--speculative-config"] * warns
