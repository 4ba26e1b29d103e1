"""A short run of the measures that let `compact` round by default."""

import pytest

from benchmarks.quality import perplexity, voice_decibels
from tests.support.kernels import native


@pytest.mark.slow
def test_int8_keeps_perplexity_within_two_percent():
    exact, rounded = (perplexity(native(quantization=kind), 4, 256) for kind in ("none", "int8"))
    assert exact < 20
    assert rounded != exact
    assert rounded == pytest.approx(exact, rel=0.02)


def test_the_voice_is_exact_in_float32_and_close_in_bfloat16():
    assert voice_decibels(native()) > 90
    assert 35 < voice_decibels(native(dtype="bfloat16")) < 90
