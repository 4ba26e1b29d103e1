"""What vLLM is given of a quantized checkpoint. `make test-vllm` runs some of them on it."""

import contextlib
import json

import pytest

from tests.support.qwen import tiny
from tutti.errors import SetupError
from tutti.hub import ModelFiles
from tutti.quantization import read_quantization
from tutti.settings import ComputeSettings, ModelSettings
from tutti_runtime.backends import Backend, select_backend
from tutti_runtime.tiny.quantized import LAYOUTS, save_quantized
from tutti_thinker.engines import choose_engine
from tutti_thinker.families.qwen2_5_omni import Qwen25OmniThinker
from tutti_thinker.vllm.model_folder import model_folder
from tutti_thinker.vllm.quantized import quantization_config, refuse_unreadable

METHODS = ("awq", "gptq", "fp8", "compressed-tensors", "quark")
ATTENTION = r"thinker\.model\.layers\.\d+\.self_attn\.._proj"


@pytest.fixture(autouse=True)
def own_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def load(folder, with_decoder=False):
    backend = select_backend(ComputeSettings(device="torch:cpu"))
    return Qwen25OmniThinker(ModelFiles(str(folder)), backend, ModelSettings(), with_decoder=with_decoder)


def given_to_vllm(folder, name="config.json"):
    return json.loads((model_folder(load(folder), ModelFiles(str(folder))) / name).read_text())


def described(folder, entry, description=None):
    (folder / "config.json").write_text(json.dumps({"model_type": "qwen2", "quantization_config": entry}))
    if description:
        (folder / "quant_model_description.json").write_text(json.dumps(description))
    return ModelFiles(str(folder))


def test_layers_in_16_bits_are_exempt_though_the_config_omits_them(tmp_path):
    config = given_to_vllm(save_quantized(tiny("qwen2_5_omni"), tmp_path / "model", "awq", ATTENTION))
    exempt = config["quantization_config"]["modules_to_not_convert"]
    assert {"thinker.model.layers.0.mlp.down_proj", "thinker.lm_head"} < set(exempt)
    assert not [name for name in exempt if "self_attn" in name or not name.startswith("thinker.")]


def test_names_and_patterns_get_the_thinkers_prefix(tmp_path):
    names = ["lm_head", r"re:^model\.layers\.0\..*", "model.language_model.norm", "re:.*gate$", "visual"]
    entry = {"quant_method": "gptq", "dynamic": {"-:model.layers.1": {}}, "ignore": [*names, "thinker.x"]}
    found = quantization_config(described(tmp_path, entry | {"static_groups": True}), "thinker.", [])
    assert found["ignore"] == [
        *("thinker.lm_head", r"re:^thinker.model\.layers\.0\..*", "thinker.model.norm"),
        *("re:.*gate$", "visual", "thinker.x"),
    ]
    assert (found["dynamic"], found["desc_act"]) == ({"-:thinker.model.layers.1": {}}, False)


def test_modelslims_description_goes_with_its_shards(tmp_path):
    folder = save_quantized(tiny("qwen2_5_omni"), tmp_path / "model", "modelslim-w8a8", ATTENTION)
    path = folder / "quant_model_description.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"thinker.version": "1.0.0"}))
    description = given_to_vllm(folder, path.name)
    assert description["thinker.model.layers.0.self_attn.q_proj.weight"] == "W8A8"
    assert (description["thinker.lm_head.weight"], description["version"]) == ("FLOAT", "1.0.0")


def test_a_format_that_only_vllm_reads_is_passed_on(tmp_path):
    folder = save_quantized(tiny("qwen2_5_omni"), tmp_path / "model", "w8a8", ATTENTION)
    config = json.loads((folder / "config.json").read_text())
    entry = {"quant_method": "quark", "exclude": ["lm_head"]}
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": entry}))
    assert given_to_vllm(folder)["quantization_config"] == entry | {"exclude": ["thinker.lm_head"]}
    with pytest.raises(SetupError, match="'quark', which Tutti cannot run"):
        choose_engine(ComputeSettings(), Qwen25OmniThinker, ModelFiles(str(folder)))
    with pytest.raises(SetupError, match="'quark', which Tutti cannot run"):
        load(folder, with_decoder=True)


@pytest.mark.parametrize(
    ("entry", "description", "words"),
    [
        (LAYOUTS["w8a8"].config, None, None),
        (LAYOUTS["awq"].config, None, None),
        (LAYOUTS["gptq"].config, None, "with activation order.*Leave out --engine vllm"),
        ({"quant_method": "gguf"}, None, "gguf, which vLLM does not read"),
        ({"quant_method": "quark"}, None, None),
        ({"load_in_4bit": True}, None, "bitsandbytes"),
        (None, {"a.weight": "W8A8"}, "modelslim .*vLLM does not read on this device"),
        (None, {"a.weight": "W4A8_DYNAMIC"}, "W4A8_DYNAMIC"),
    ],
)
def test_what_vllm_cannot_read_is_refused_from_the_config(tmp_path, entry, description, words):
    with pytest.raises(SetupError, match=words) if words else contextlib.nullcontext():
        refuse_unreadable(files := described(tmp_path, entry, description), METHODS)
        found = read_quantization(files, strict=False)
        if reason := Backend.quantization_refusal(found, ComputeSettings(engine="vllm")):
            raise SetupError(reason)
