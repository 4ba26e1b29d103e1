import pytest

from tutti.errors import SetupError
from tutti.hub import ModelFiles
from tutti_talker.families.kokoro.voices import find_voices

HUB = ModelFiles("onnx-community/Kokoro-82M-v1.0-ONNX")


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "voices").mkdir()
    for name in ("af_alloy", "af_heart", "bf_emma", "jf_alpha", "mine"):
        (tmp_path / "voices" / f"{name}.bin").write_bytes(bytes(2048))
    return tmp_path


def names(asked, files=HUB):
    return [voice.name for voice in find_voices(asked, files)]


def test_the_hubs_voices_are_listed_without_a_download():
    assert (len(names([])), names([])[0]) == (49, "af_heart")
    assert names(["BF_Emma"]) == ["bf_emma"]
    assert names(["bf_emma", "all"])[:2] == ["bf_emma", "af_heart"]


def test_a_folder_gives_the_voices_whose_language_is_served(folder):
    expected = ["af_heart", "af_alloy", "bf_emma", "mine"]
    assert names([], ModelFiles(str(folder))) == names([str(folder)]) == expected
    first, *rest = find_voices(["bf_emma", str(folder)], HUB)
    assert (first.espeak_voice, first.read(HUB).shape, len(rest)) == ("en", (2, 256), 3)


@pytest.mark.parametrize("asked", ["jf_alpha", "en_US-john-medium"])
def test_an_unknown_voice_lists_the_choices(asked):
    with pytest.raises(SetupError, match="some of: af_heart"):
        names([asked])


@pytest.mark.parametrize("content", [b"", b"version https://git-lfs", b"\xff" * 1024, b"text" * 256])
def test_a_broken_file_is_named(tmp_path, content):
    (path := tmp_path / "af_bad.bin").write_bytes(content)
    with pytest.raises(SetupError, match=r"af_bad\.bin is not a Kokoro voice"):
        find_voices([str(path)], HUB)[0].read(HUB)
