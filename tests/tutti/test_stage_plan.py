import json

import pytest

from tests.support.golden import MINIMIND
from tests.support.processes import run_tutti
from tutti.errors import SetupError
from tutti.settings import DEFAULT_VISION_MODEL, ComputeSettings, ModelSettings
from tutti.stage_plan import each_model, plan_stages, vision_thinker


def plan(*models, compute=None, overrides=None, **served):
    all_served = each_model(ModelSettings(**served), [*map(str, models)])
    return plan_stages(all_served, ComputeSettings(**compute or {}), overrides or {})


@pytest.fixture
def folder(tmp_path):
    def save(name, model_type="llama", gigabytes=None):
        (path := tmp_path / name).mkdir()
        (path / "config.json").write_text(json.dumps({"model_type": model_type}))
        if gigabytes:
            index = {"metadata": {"total_size": gigabytes << 30}}
            (path / "model.safetensors.index.json").write_text(json.dumps(index))
        return path

    return save


@pytest.mark.parametrize(
    ("model", "overrides", "shares"),
    [
        (MINIMIND, {}, [0.675, 0.135, 0.09]),
        (MINIMIND, {"talker": {"device": "cuda:0"}}, [0.675, 0.135, 0.09]),
        (MINIMIND, {"talker": {"device": "cuda:1"}}, [0.7941, 0.9, 0.1059]),
        (MINIMIND, {"talker": {"gpu_memory_utilization": 0.1}}, [0.675, 0.1, 0.09]),
        ("compact", {}, [None] * 4),
    ],
)
def test_a_family_without_a_footprint_gets_fixed_shares(model, overrides, shares):
    stages = plan(model, image_model="none", overrides=overrides)
    assert [stage.gpu_memory_utilization for stage in stages.values()] == shares


def test_the_vision_model_takes_nothing_from_a_share_that_was_given():
    def share(**options):
        return plan(MINIMIND, text_only=True, vision_model="my/eyes", **options)[
            "thinker"
        ].gpu_memory_utilization

    assert (share(), share(compute={"gpu_memory_utilization": 0.2})) == (0.675, 0.2)


def test_only_the_thinker_is_split_over_cards():
    stages = plan(MINIMIND, compute={"device": "cuda:0,cuda:1"})
    assert [stage.device for stage in stages.values()] == ["cuda:0,cuda:1", "cuda:1", "cuda:1", "cuda:1"]
    assert [stage.gpu_memory_utilization for stage in stages.values()] == [0.675, 0.135, 0.09, None]


def test_models_share_one_voice_and_divide_a_card_by_their_size(folder):
    stages = plan(folder("a", gigabytes=16), folder("b"), MINIMIND, served_model_name=("a", "b,bee", "omni"))
    assert {key: stage.gpu_memory_utilization for key, stage in stages.items()} == {
        "thinker": None,
        "talker": None,
        "code2wav": None,
        "thinker of b": None,
        "thinker of omni": 0.1125,
        "talker of omni": 0.0225,
        "code2wav of omni": 0.015,
        "diffusion": None,
    }
    assert stages["thinker of b"].names == ("b", "bee")
    assert len({stage.port for stage in stages.values()}) == len(stages)


def test_speech_alone_starts_no_language_model(folder):
    assert list(plan(folder("whisper", "whisper"))) == ["thinker"]
    assert list(plan("en_US-john-medium")) == ["talker", "code2wav"]


def test_only_compact_has_a_vision_model_unasked(folder):
    compute = {"engine": "vllm", "max_model_len": 99, "threads": 3}
    vision = vision_thinker(plan("compact", compute=compute, served_model_name=("x",))["vision"])
    assert (vision.names, vision.background) == ((DEFAULT_VISION_MODEL,), True)
    assert (vision.engine, vision.max_model_len, vision.threads) == ("native", None, 3)
    assert "vision" not in plan("compact", vision_model="none")
    assert "vision" not in plan(text := folder("text"))
    assert vision_thinker(plan(text, vision_model="my/eyes")["vision"]).model == "my/eyes"


def test_a_vision_model_that_is_served_anyway_is_not_loaded_twice():
    stages = plan("compact", "smolvlm2", served_model_name=("text", "eyes"), text_only=True)
    assert (list(stages), stages["thinker"].vision_model) == (["thinker", "thinker of eyes"], "eyes")


@pytest.mark.parametrize(
    ("names", "words"),
    [((), "Two models are named 'compact'"), (("a",), "one for each"), (("a", "b,a"), "'a'")],
)
def test_each_model_needs_its_own_names(names, words):
    with pytest.raises(SetupError, match=words):
        plan("compact", "compact", served_model_name=names)


def test_a_model_after_the_served_names_is_not_taken_for_a_name():
    result = run_tutti("serve", "--device", "nothing", "--served-model-name", "main", "org/model")
    assert "took 'org/model' as a name" in result.stderr


def test_only_its_own_flag_narrows_qwen2_5_omnis_vocoder(folder):
    def dtypes(model, **overrides):
        stages = plan(model, compute={"dtype": "bfloat16"}, overrides=overrides, image_model="none")
        return [stage.dtype for stage in stages.values()]

    assert dtypes(omni := folder("omni", "qwen2_5_omni")) == ["bfloat16", "bfloat16", "auto"]
    assert dtypes(omni, code2wav={"dtype": "float16"}) == ["bfloat16", "bfloat16", "float16"]
    assert dtypes(folder("text")) == ["bfloat16"] * 3
