"""GGUF's tensors, against the `gguf` library's own decoding."""

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from tests.support.gguf_files import blank_model, random_blocks, write
from tutti.errors import SetupError
from tutti.gguf.files import open_gguf
from tutti_runtime.checkpoints.quantized.gguf_blocks import BLOCK_TYPES
from tutti_runtime.checkpoints.quantized.gguf_tensors import GgufTensors

UP, EMBEDDING = "blk.0.ffn_up.weight", "model.embed_tokens.weight"


def tensors_with(folder, changes, hidden=32):
    keys, tensors = blank_model(hidden=hidden)
    return GgufTensors(open_gguf(str(write(folder / "model.gguf", keys, tensors | changes))))


@pytest.mark.parametrize("kind", BLOCK_TYPES, ids=lambda kind: kind.name)
def test_integer_types_convert_without_rounding(tmp_path, kind):
    blocks = random_blocks(kind, 2000, 512)  # Long enough to be read in pieces.
    weight = tensors_with(tmp_path, {"token_embd.weight": (blocks, kind)}, 512).read(EMBEDDING)
    expected = gguf.dequantize(blocks, kind).reshape(-1, weight.group)
    error = np.abs(weight.dequantized().numpy().reshape(expected.shape) - expected).max(axis=1)
    # An offset is added in another order, which shows in float32's last digit.
    limit = (
        0
        if weight.offsets is None
        else 1e-6 * (16 * weight.scales.abs() + weight.offsets.abs()).flatten().numpy()
    )
    assert expected.any() and (error <= limit).all()
    assert weight.values.shape == (2000, 256 if weight.bits == 4 else 512)


@pytest.mark.parametrize("kind", [Type.IQ2_XS, Type.IQ3_S, Type.TQ2_0], ids=lambda kind: kind.name)
def test_code_books_are_rounded_to_8_bits_with_a_warning(tmp_path, caplog, kind):
    blocks = random_blocks(kind, 40, 256)
    weight = tensors_with(tmp_path, {"token_embd.weight": (blocks, kind)}, 256).read(EMBEDDING)
    expected = gguf.dequantize(blocks, kind)
    assert np.linalg.norm(weight.dequantized().numpy() - expected) < 0.01 * np.linalg.norm(expected)
    assert f"no kernels for {kind.name}" in caplog.text


def test_the_size_in_memory_is_known_from_the_header(tmp_path):
    for kind in BLOCK_TYPES:
        keys, tensors = blank_model(hidden=256)
        rows = {name: len(array) for name, (array, _) in tensors.items() if array.ndim == 2}
        tensors |= {name: (random_blocks(kind, count, 256), kind) for name, count in rows.items()}
        files = open_gguf(str(write(tmp_path / "model.gguf", keys, tensors)))
        loaded = sum(weight.nbytes for weight in map(GgufTensors(files).read, files.tensor_names))
        assert files.weight_bytes == pytest.approx(loaded, rel=0.01), kind


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({UP: (np.ones((32, 32), np.int32), Type.I32)}, f"{UP} in the type I32, which Tutti cannot read"),
        ({UP: (np.full((32, 18), 255, np.uint8), Type.Q4_0)}, f"{UP} holds NaN"),
        ({UP: (np.full((32, 32), np.inf, np.float16), Type.F16)}, f"{UP} holds NaN or infinity"),
        ({"output_norm.weight": (np.zeros(32, np.float32), Type.F32)}, "output_norm.weight holds only zeros"),
        ({"output_norm.weight": (np.ones(34, np.uint8), Type.Q8_0)}, r"output_norm.weight in Q8_0.*\[32\]"),
    ],
)
def test_a_tensor_that_cannot_be_used_is_named(tmp_path, changes, message):
    with pytest.raises(SetupError, match=message):
        tensors = tensors_with(tmp_path, changes)
        list(map(tensors.read, tensors.shard_of))


def test_a_cut_file_names_the_first_tensor_that_is_not_whole(tmp_path):
    path = write(tmp_path / "model.gguf", *blank_model())
    path.write_bytes(path.read_bytes()[:-1000])
    with pytest.raises(
        SetupError, match=r"model.gguf is cut short.*blk.0.ffn_down.weight.*Download it again"
    ):
        GgufTensors(open_gguf(str(path)))
