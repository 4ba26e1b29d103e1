import pytest

from tutti import catalogue
from tutti.errors import SetupError
from tutti.settings import ModelSettings


def talker_of(tts_model):
    return catalogue.for_stage("talker", catalogue.resolve("compact"), ModelSettings(tts_model=tts_model))


@pytest.mark.parametrize(
    "name", ["piper", "rhasspy/piper-voices", "en_US-john-medium", "my/voice.onnx", None]
)
def test_every_way_to_name_piper_keeps_the_default_models_precision(name, tmp_path):
    (tmp_path / "voice.onnx").touch()
    model = talker_of(name or str(tmp_path))
    assert model.families() == {"talker": "piper", "code2wav": "piper"} and model.suits_int8


def test_kokoro_is_recognised_by_its_config(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "style_text_to_speech_2"}')
    assert talker_of(str(tmp_path)).model_type == talker_of("kokoro").model_type


def test_a_language_model_whose_name_begins_with_a_locale_is_not_a_voice(tmp_path):
    (folder := tmp_path / "zh_TW-llama-7b").mkdir()
    (folder / "config.json").write_text('{"model_type": "llama"}')
    assert catalogue.resolve(str(folder)).model_type == "llama"


def test_none_leaves_out_only_a_borrowed_voice():
    served = ModelSettings(tts_model="none")
    assert catalogue.roles(catalogue.resolve("compact"), served) == ["thinker"]
    assert "talker" in catalogue.roles(catalogue.Model("any", "qwen2_5_omni"), served)


@pytest.mark.parametrize("name", ["compact", "kokorro"])
def test_a_wrong_name_gets_the_choices(name):
    with pytest.raises(SetupError, match="Give --tts-model one of piper, kokoro"):
        talker_of(name)
