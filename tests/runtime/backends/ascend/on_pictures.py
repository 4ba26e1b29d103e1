"""The diffusion stage on a 910, and on the CPU beside it. test_simulated.py runs this file."""

import numpy as np
import pytest
import torch
from torch_npu import chip

from tests.support.pipelines import tiny_lcm, tiny_qwen_image
from tutti import catalogue, plugins
from tutti.settings import StageSettings
from tutti.v1.diffusion_pb2 import DrawStart
from tutti_diffusion.engine.picture import Picture
from tutti_runtime.backends import select_backend

pytestmark = pytest.mark.slow

ORDER = {"prompt": "a cup of coffee", "width": 48, "height": 32, "steps": 3, "seed": 7}
# A negative prompt of another length, so that attention has a mask.
PIPELINES = {tiny_qwen_image: ORDER | {"negative_prompt": "dark"}, tiny_lcm: ORDER}


@torch.no_grad()
def draw(make, **settings):
    settings, model = StageSettings(threads=1, **settings), catalogue.resolve(str(make()))
    family = plugins.load("families.diffusion", model.families()["diffusion"], "")
    drawing, events = family(model, select_backend(settings), settings), []
    picture = Picture(DrawStart(**PIPELINES[make]), 0, events.append)
    while not picture.over:
        drawing.advance([picture])
    return events[-1].pixels.astype(int)


@pytest.mark.parametrize("offload", ["none", "encoder", "all"])
@pytest.mark.parametrize("make", PIPELINES)
def test_pictures_are_the_cpus(make, offload):
    if (make, offload) == (tiny_lcm, "all"):
        pytest.skip("diffusers assigns to .data, which cannot turn a host tensor into a simulated one")
    before = chip.calls["npu:0"]
    expected = draw(make, device="cpu")
    assert chip.calls["npu:0"] == before
    found = draw(make, device="ascend910", dtype="float32", image_offload=offload)
    assert chip.calls["npu:0"] > before
    assert expected.std() > 10
    assert np.abs(found - expected).max() <= 1


@pytest.mark.parametrize("make", PIPELINES)
def test_in_bfloat16_too(make):
    found, expected = draw(make, device="ascend910:1"), draw(make, device="torch:cpu", dtype="bfloat16")
    assert np.abs(found - expected).mean() < 0.1 * expected.std()
