"""What each chip refuses from a checkpoint's config alone, and that its advice runs there."""

import json
from pathlib import Path

import pytest

from tests.support.plans import AWQ, LARGE, save_published, sized
from tutti.cli import main
from tutti.errors import SetupError
from tutti.memory import advice
from tutti.memory.card import GIB
from tutti.settings import ComputeSettings
from tutti_runtime.backends.ascend import Ascend310PBackend, Ascend910Backend
from tutti_runtime.stage.memory import check_can_run


def compressed(bits, group=None, input_bits=None):
    weights = {"num_bits": bits, "group_size": group}
    scheme = {"weights": weights, "input_activations": input_bits and {"num_bits": input_bits}}
    return {"quant_method": "compressed-tensors", "config_groups": {"all": scheme}}


# The remedy, if the native engine runs the edition on that chip, and if it does not.
NATIVE, OTHER = r"\. Leave out --engine vllm, or choose the 16-bit", r"\. Choose the 16-bit"


@pytest.mark.parametrize(
    ("edition", "on_910", "on_310p"),
    [
        (compressed(8, input_bits=8), None, NATIVE),
        (compressed(8), NATIVE, NATIVE),
        (compressed(4, 128), NATIVE, OTHER),
        (AWQ, NATIVE, OTHER),
        ({"quant_method": "fp8"}, OTHER, OTHER),
        ({"quant_method": "quark"}, OTHER, OTHER),
        ("W8A8_DYNAMIC", None, None),
        ("W8A16", None, NATIVE),
        ("W8A8S", NATIVE, None),
        ("W4A8_DYNAMIC", None, "W4A8_DYNAMIC" + OTHER),
        ("W8A8SC", OTHER, OTHER),
    ],
)
def test_what_vllm_ascend_lacks_on_a_chip_is_refused(tmp_path, edition, on_910, on_310p):
    if isinstance(edition, dict):
        model = save_published(tmp_path, LARGE, quantization_config=edition)
    else:
        model = save_published(tmp_path, LARGE)
        Path(model, "quant_model_description.json").write_text(json.dumps({"thinker.a.weight": edition}))
    (thinker,) = (x for x in sized(model, compute={"engine": "vllm"}) if x.role == "thinker")
    for kind, words in ((Ascend910Backend, on_910), (Ascend310PBackend, on_310p)):
        if words is None:
            check_can_run(thinker, kind)
        else:
            with pytest.raises(SetupError, match=f"On an {kind.chip}, vLLM cannot run .*{words}"):
                check_can_run(thinker, kind)


def test_a_talker_beside_vllm_is_judged_by_the_chips_own_operators(tmp_path):
    model = save_published(tmp_path, LARGE, quantization_config=AWQ)
    index = {"weight_map": {"talker.model.layers.0.mlp.up_proj.scales": "model.safetensors"}}
    Path(model, "model.safetensors.index.json").write_text(json.dumps(index))
    (talker,) = (x.with_settings(engine="vllm") for x in sized(model) if x.role == "talker")
    check_can_run(talker, Ascend910Backend)
    with pytest.raises(SetupError, match="An ascend310p has no operator for weights in awq"):
        check_can_run(talker, Ascend310PBackend)


def test_vllm_on_a_full_910_is_not_told_to_take_awq(tmp_path, capsys):
    flags = ("--card-memory", "20", "--device", "ascend910", "--engine", "vllm")
    assert main(["doctor", save_published(tmp_path, LARGE), *flags]) == 1
    text = "".join(capsys.readouterr())
    assert "W8A8" in text and "4 bits" not in text


@pytest.mark.parametrize("kind", [Ascend910Backend, Ascend310PBackend])
def test_int4_is_advised_only_where_it_runs(tmp_path, kind):
    def can_run(edition):
        return not kind.quantization_refusal(edition, ComputeSettings())

    stages = sized(save_published(tmp_path, LARGE), text_only=True, image_model="none")
    found = advice.remedies(stages, kind.imagined_card(16 * GIB), kind.chip, can_run)
    assert ("--quantization int4" in found) == (kind is Ascend910Backend)
