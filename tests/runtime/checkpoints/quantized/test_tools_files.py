"""One layer from each format's own tool, against what that format's library reads from it."""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors import safe_open

from tutti.hub import ModelFiles
from tutti_runtime.checkpoints.reader import Checkpoint

FILES = sorted((Path(__file__).parents[3] / "data" / "quantized").glob("*.safetensors"))


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_a_tools_layer_is_read_as_its_library_reads_it(tmp_path, path):
    shutil.copyfile(path, tmp_path / "model.safetensors")
    with safe_open(path, "pt") as file:
        for name, text in file.metadata().items():
            (tmp_path / name).write_text(text)
        layer = max(file.keys(), key=len).rpartition(".")[0]
    checkpoint = Checkpoint(ModelFiles(str(tmp_path)))
    inputs = checkpoint.take("inputs", None)
    found = checkpoint.take_weight(layer, 64, len(inputs)).dequantized().double() @ inputs
    torch.testing.assert_close(found, checkpoint.take("outputs", 64), atol=1e-5, rtol=0)
    checkpoint.finish()
