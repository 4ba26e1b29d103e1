"""The tiny Qwen checkpoints against facts about the published ones. tests/data/qwen has the sources."""

import itertools
import json
import math
import re
from pathlib import Path

import pytest
from safetensors.torch import load_file

from tests.support.qwen import KINDS, reference_model, tiny
from tests.support.qwen_sizes import PUBLISHED
from tutti_runtime.families.qwen_omni.tiny import stage_of, weight_shapes
from tutti_runtime.families.qwen_omni.tiny_configs import model_config

# A model, one of its stages or None for all, and the tensors (where known) and parameters that it has.
COUNTS = [
    ("Qwen2.5-VL-3B-Instruct", None, 824, 3_754_622_976),
    ("Qwen2.5-VL-7B-Instruct", None, None, 8_292_166_656),
    ("Qwen2.5-Omni-3B", "thinker", 1442, 4_703_464_448),
    ("Qwen2.5-Omni-3B", "talker", 293, 384_604_928),
    ("Qwen2.5-Omni-3B", "code2wav", 809, 449_051_296),
    ("Qwen2.5-Omni-7B", "thinker", 1346, 8_931_813_888),
    ("Qwen2.5-Omni-7B", None, None, 10_732_225_440),
    ("Qwen3-Omni-30B-A3B-Instruct", None, 28_010, 35_259_818_545),
    ("Qwen3-Omni-30B-A3B-Instruct", "talker", 8037, 3_324_596_480),
    ("Qwen3-Omni-30B-A3B-Instruct", "code2wav", 230, 216_016_577),
    ("Qwen3-Omni-30B-A3B-Captioner", None, 19_743, 31_719_205_488),
]


def published_names(kind):
    for line in (Path(__file__).parents[1] / "data" / "qwen" / f"{kind}.txt").read_text().split():
        yield from map("".join, itertools.product(*(part.split(",") for part in re.split("[{}]", line))))


@pytest.mark.parametrize("kind", KINDS)
def test_the_tiny_weights_have_the_published_names(kind):
    names = json.loads((tiny(kind) / "model.safetensors.index.json").read_text())["weight_map"]
    assert {re.sub(r"(?<=\.)\d+(?=\.)", "N", name) for name in names} == set(published_names(kind))


@pytest.mark.parametrize("kind", KINDS)
def test_transformers_reads_every_weight_by_those_names(kind):
    """It would fill a weight that it missed with its own numbers, and only warn."""
    stored = [x for shard in tiny(kind).glob("*.safetensors") for x in load_file(shard).items()]
    expected = sum(weight.double().square().sum() for name, weight in stored if "inv_freq" not in name)
    loaded = sum(weight.double().square().sum() for weight in reference_model(kind).state_dict().values())
    assert float(loaded) == pytest.approx(float(expected), rel=1e-12)


@pytest.mark.parametrize("model", PUBLISHED)
def test_at_the_published_sizes_the_layout_has_the_published_counts(model):
    shapes = weight_shapes(model_config(*PUBLISHED[model]))
    for _, stage, tensors, parameters in (row for row in COUNTS if row[0] == model):
        sizes = [math.prod(shape) for name, shape in shapes.items() if stage in (None, stage_of(name))]
        assert (len(sizes), sum(sizes)) == (tensors or len(sizes), parameters)
