import numpy as np
import pytest

from tutti_talker.families.piper.prosody import draw_noise


# The limits and deviations of a standard normal cut to its central mass.
@pytest.mark.parametrize(
    ("top_p", "limit", "deviation"), [(0.95, 1.96, 0.8711), (0.68, 0.9945, 0.537), (0, 0, 0)]
)
def test_top_p_keeps_the_central_mass(top_p, limit, deviation):
    noise = draw_noise(np.random.default_rng(0), 2, top_p, (100, 1000))
    assert np.abs(noise).max() == pytest.approx(2 * limit, abs=0.01)
    assert noise.std() == pytest.approx(2 * deviation, abs=0.01)
