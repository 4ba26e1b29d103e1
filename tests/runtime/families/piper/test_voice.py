import onnx
import pytest

from tests.support.piper import MEDIUM, edited_voice
from tutti.errors import SetupError
from tutti_runtime.families.piper.voice import find_voices, latent_spec


def refusal(*asked):
    with pytest.raises(SetupError) as caught:
        for voice in find_voices([str(item) for item in asked]):
            voice.read_graph()
    assert "\n" not in caught.value.message
    return caught.value.message


def test_names_files_and_folders_keep_their_order_and_count_once(tmp_path):
    (tmp_path / "deep").mkdir()
    edited_voice(tmp_path / "deep", "b")
    first = edited_voice(tmp_path, "z", audio={"sample_rate": 16000})
    voices = find_voices([str(first), MEDIUM, str(tmp_path)])
    assert [(voice.name, voice.sample_rate) for voice in voices] == [
        ("z", 16000),
        (MEDIUM, 22050),
        ("b", 22050),
    ]


def test_speakers_are_named_after_their_voice(tmp_path):
    edited_voice(tmp_path, "a", num_speakers=2, speaker_id_map={"x": 0, "y": 1}, default_speaker_id=1)
    edited_voice(tmp_path, "b", num_speakers=2)
    named, numbered = find_voices([str(tmp_path)])
    assert named.speakers == {"a": 1, "a/x": 0, "a/y": 1}
    assert numbered.speakers == {"b": 0, "b/0": 0, "b/1": 1}


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"phoneme_type": "pinyin"}, "phoneme_type is 'pinyin'"),
        ({"audio": {}}, "sample_rate"),
        ({"num_speakers": 2, "speaker_id_map": {"x": 2}}, "num_speakers"),
    ],
)
def test_a_configuration_that_cannot_be_served_is_refused(tmp_path, config, cause):
    assert cause in refusal(edited_voice(tmp_path, "v", **config))


def test_missing_and_broken_files_are_named(tmp_path):
    assert "no .onnx file" in refusal(tmp_path)
    assert "not a file, a folder or a Piper name" in refusal("john")
    path = edited_voice(tmp_path, "v")
    assert "not an .onnx file" in refusal(f"{path}.json")
    path.unlink()
    path.write_bytes(b"<html>Not found</html>")
    assert "cannot be read as an ONNX model" in refusal(path)
    path.write_bytes(b"")
    assert "no dec.conv_pre.weight" in refusal(path)
    path.with_suffix(".onnx.json").unlink()
    assert "v.onnx.json is missing" in refusal(path)


def test_two_voices_cannot_share_a_name(tmp_path):
    path = edited_voice(tmp_path, MEDIUM)
    path.unlink()
    path.touch()
    assert "Rename one" in refusal(MEDIUM, path)


def test_voices_must_share_a_width():
    assert latent_spec([192, 192]).width == 192
    with pytest.raises(SetupError, match="different widths"):
        latent_spec([192, 96])


def test_a_graph_may_need_no_other_file_and_no_custom_operator(tmp_path):
    path = edited_voice(tmp_path, "v")
    path.unlink()
    elsewhere = onnx.TensorProto(data_location="EXTERNAL", external_data=[{"key": "location", "value": "x"}])
    custom = onnx.helper.make_node("EPContext", [], ["y"], domain="com.microsoft")
    for parts, cause in [
        ({"initializer": [elsewhere]}, "another file"),
        ({"node": [onnx.helper.make_node("Constant", [], ["y"], value=elsewhere)]}, "another file"),
        ({"node": [onnx.helper.make_node("Loop", [], ["y"], body=onnx.GraphProto(node=[custom]))]}, "custom"),
    ]:
        path.write_bytes(onnx.ModelProto(graph=parts).SerializeToString())
        assert cause in refusal(path)
