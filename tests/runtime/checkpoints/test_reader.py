"""No code in a checkpoint is run, and a file that is not weights gets a clear error."""

import json
import re
from pathlib import Path

import pytest
import torch

from tests.support.pickles import MakesFolder
from tutti.errors import SetupError
from tutti.hub import ModelFiles
from tutti.settings import ModelSettings
from tutti_runtime.checkpoints.reader import Checkpoint
from tutti_runtime.families.minimind_o.mimi import open_mimi
from tutti_talker.families.minimind_o.voice_cloning import load_voices

BOTH_FORMS = pytest.mark.parametrize("zipped", [True, False])


def checkpoint(folder):
    return Checkpoint(ModelFiles(str(folder)))


def voices(folder):
    return load_voices(ModelSettings(), ModelFiles(str(folder)))


@BOTH_FORMS
def test_pickled_tensors_are_read(tmp_path, zipped):
    torch.save({"a": torch.arange(3)}, tmp_path / "pytorch_model.bin", _use_new_zipfile_serialization=zipped)
    assert checkpoint(tmp_path).take("a", 3).tolist() == [0, 1, 2]


@BOTH_FORMS
@pytest.mark.parametrize(("name", "read"), [("pytorch_model.bin", checkpoint), ("voices.pt", voices)])
def test_pickled_code_is_refused_whatever_the_environment_says(tmp_path, monkeypatch, zipped, name, read):
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    torch.save({"a": MakesFolder(tmp_path / "ran")}, tmp_path / name, _use_new_zipfile_serialization=zipped)
    with pytest.raises(SetupError, match="holds code"):
        read(tmp_path)
    assert not (tmp_path / "ran").exists()
    torch.load(tmp_path / name, weights_only=False)
    assert (tmp_path / "ran").exists()


@pytest.mark.parametrize("write", [Path.touch, lambda path: torch.save([1], path)], ids=["empty", "a list"])
def test_a_file_that_is_not_weights(tmp_path, write):
    write(tmp_path / "pytorch_model.bin")
    with pytest.raises(SetupError, match="cannot be read as weights"):
        checkpoint(tmp_path)


def test_a_codecs_config_cannot_choose_a_kernel_from_the_hub(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "mimi", "attn_implementation": "a/b"}))
    torch.save({}, tmp_path / "pytorch_model.bin")
    config, _ = open_mimi(ModelSettings(codec_model=str(tmp_path)))
    assert config._attn_implementation == "sdpa"


def test_the_source_has_no_unguarded_way_to_load_code():
    root = Path(__file__).parents[3]
    unguarded = re.compile(
        r"torch\.load\((?!.*weights_only=True)|pickle\.load|allow_pickle|torch\.jit\.load|onnx\.load\("
        r"|trust_remote_code\W+True|register_custom_ops_library"
    )
    files = [
        path for top in ("tutti", "runtime", "services", "gateway") for path in (root / top).rglob("*.py")
    ]
    assert len(files) > 100
    assert [path for path in files if unguarded.search(path.read_text())] == []
