"""The vision encoder of the Qwen families."""

import numpy as np
import pytest
import torch

from tests.support.engines import LocalThinker
from tests.support.qwen import tiny
from tests.support.qwen_media import picture
from tutti.settings import ModelSettings
from tutti.v1.prompt_pb2 import MediaOptions
from tutti_thinker.media.patches import step_patches


@pytest.mark.parametrize("kind", ["qwen2_5_vl", "qwen2_5_omni"])
def test_an_overflow_in_the_last_block_stays_out_of_the_embeddings(kind):
    def embeddings(dtype):
        vision = LocalThinker(tiny(kind), device="torch:cpu", dtype=dtype).family.vision
        # As in the real weights, one channel of the last MLP outgrows float16.
        spike = torch.zeros(vision._module.config.hidden_size).index_fill(0, torch.tensor(3), 1e5)
        vision._module.blocks[-1].mlp.register_forward_hook(lambda _, __, x: x + spike.to(x.dtype))
        pixels = np.random.default_rng(0).integers(0, 256, (56, 84, 3), np.uint8)
        return vision.see(step_patches([pixels], vision.spec), vision.spec.plan(1, (56, 84))).float()

    torch.testing.assert_close(embeddings("float16"), embeddings("float32"), atol=0.05, rtol=0)


def test_the_servers_limit_reduces_a_picture_with_a_notice_but_not_one_whose_size_is_asked_for():
    vision = LocalThinker(
        tiny("qwen2_5_vl"), served=ModelSettings(max_input_pixels=28 * 28 * 4)
    ).family.vision
    plan, notice = vision.plan_picture(picture(0, 112, 112), MediaOptions(), None)
    assert plan.tokens == 4 and "from 112×112 to 56×56" in notice
    plan, notice = vision.plan_picture(picture(0, 112, 112), MediaOptions(max_pixels=112 * 112), None)
    assert (plan.tokens, notice) == (16, "")
    assert vision.plan_picture(picture(0, 56, 56), MediaOptions(), None)[1] == ""
