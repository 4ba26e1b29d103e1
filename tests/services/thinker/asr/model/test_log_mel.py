import numpy as np
import pytest
from transformers import WhisperFeatureExtractor

from tutti_thinker.asr.model.log_mel import LogMel


@pytest.mark.parametrize(("bins", "length"), [(80, 20_000), (128, 200_000)])
def test_the_features_equal_those_of_transformers(bins, length):
    samples = np.random.default_rng(0).standard_normal(length, np.float32) / 10
    expected = WhisperFeatureExtractor(bins)(samples, sampling_rate=16000, max_length=128_000)
    np.testing.assert_allclose(LogMel(bins)(samples, 128_000), expected.input_features[0], rtol=0, atol=1e-6)
