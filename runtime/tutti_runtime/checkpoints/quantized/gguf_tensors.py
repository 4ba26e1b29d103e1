"""The tensors of a GGUF model, under transformers' names and in its order of rows."""

import logging
import math
from pathlib import Path

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from torch import Tensor

from tutti.errors import SetupError
from tutti.gguf.files import GgufFiles
from tutti.gguf.header import DOWNLOAD_AGAIN, TensorInfo
from tutti_runtime.checkpoints.quantized.gguf_blocks import BLOCK_TYPES, Array, BlockType, Fields
from tutti_runtime.checkpoints.quantized.weights import IntegerWeight, Weight

logger = logging.getLogger(__name__)

_FLOATS = {Type.F32: torch.float32, Type.F16: torch.float16, Type.BF16: torch.bfloat16}
# These are code books and small floats, not grouped integers. The library decodes them.
_ROUNDED = ("IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S", "TQ1_0", "TQ2_0", "MXFP4")
_READABLE = {*_FLOATS, *BLOCK_TYPES, *(Type[name] for name in _ROUNDED)}
# A tensor is converted in pieces of about this many bytes, which stay in the processor's cache.
_PIECE_BYTES = 1 << 18


class GgufTensors:
    """It downloads the files, and checks that each tensor is whole and of a type that can be read."""

    def __init__(self, files: GgufFiles) -> None:
        self._files, self._header = files, files.header
        self._config = files.read_json("config.json")
        tensors = self._header.tensors
        self.shard_of = {name: tensors[stored].filename for name, stored in files.tensor_names.items()}
        ends = {stored: info.offset + self._size(stored, info) for stored, info in tensors.items()}
        self._paths = files.download()
        for stored, end in ends.items():
            path = self._paths[tensors[stored].filename]
            if (size := path.stat().st_size) < end:
                raise SetupError(
                    f"The GGUF file {path} is cut short: it has {size:,} bytes, and the tensor {stored} ends "
                    f"at byte {end:,}. {DOWNLOAD_AGAIN}"
                )
        logger.info("reading %s", self._paths[files.shards[0]])
        if rounded := {Type(info.type).name for info in tensors.values()}.intersection(_ROUNDED):
            logger.warning(
                "Tutti has no kernels for %s, so those tensors are rounded to 8 bits, and the weights take "
                "%.1f GB. A Q4_0 or Q4_K_M file is smaller in memory, faster and more exact.",
                ", ".join(sorted(rounded)),
                files.weight_bytes / 1e9,
            )

    def read(self, name: str) -> Weight:
        stored = self._files.tensor_names[name]
        info = self._header.tensors[stored]
        path, kind = self._paths[info.filename], Type(info.type)
        weight: Weight
        if kind in _FLOATS:
            data = np.fromfile(path, np.uint8, self._size(stored, info), offset=info.offset)
            weight = numbers = torch.from_numpy(data).view(_FLOATS[kind]).view(info.shape)
        else:
            weight = _read_blocks(path, info)
            numbers = weight.scales if weight.offsets is None else weight.scales + weight.offsets
        self._check_values(stored, numbers)
        if self._config["model_type"] == "llama" and (".attn_q." in stored or ".attn_k." in stored):
            # llama.cpp rotates neighbouring rows of a head together, and transformers its two halves.
            rows = torch.arange(len(weight)).view(-1, self._config["head_dim"] // 2, 2)
            return weight[rows.transpose(1, 2).flatten()]
        return weight

    def _size(self, stored: str, info: TensorInfo) -> int:
        if info.type not in _READABLE:
            name = next((kind.name for kind in Type if kind == info.type), f"number {info.type}")
            remedy = "Choose a file in Q4_0, Q8_0 or a K mix such as Q4_K_M."
            raise self._header.error(f"has {stored} in the type {name}, which Tutti cannot read", remedy)
        weights, size = gguf.GGML_QUANT_SIZES[Type(info.type)]
        if weights > 1 and (len(info.shape) != 2 or info.shape[1] % weights):
            kind = Type(info.type).name
            raise self._header.error(f"has {stored} in {kind}, which its shape {list(info.shape)} cannot be")
        return math.prod(info.shape) // weights * size

    def _check_values(self, stored: str, numbers: Tensor) -> None:
        least, most = map(float, numbers.aminmax())
        if not (math.isfinite(least) and math.isfinite(most)):
            raise self._header.error(f"is damaged: the tensor {stored} holds NaN or infinity")
        # Some downloaders give a file its full size at once, and fill it in later.
        if least == most == 0 and stored.endswith("_norm.weight"):
            raise self._header.error(f"is incomplete: the tensor {stored} holds only zeros", DOWNLOAD_AGAIN)


def _read_blocks(path: Path, info: TensorInfo) -> IntegerWeight:
    kind, (outputs, inputs) = Type(info.type), info.shape
    form = BLOCK_TYPES.get(kind) or BlockType(8, 32, lambda blocks: _rounded(blocks, kind))
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    row_bytes = inputs // weights * size
    step = max(1, _PIECE_BYTES // row_bytes)
    fields: list[Array] = []
    with path.open("rb") as file, np.errstate(all="ignore"):  # The caller reports a NaN.
        file.seek(info.offset)
        for start in range(0, outputs, step):
            rows = min(step, outputs - start)
            pieces = form.convert(np.frombuffer(file.read(rows * row_bytes), np.uint8).reshape(-1, size))
            fields = fields or [np.empty((outputs, piece.size // rows), piece.dtype) for piece in pieces]
            for field, piece in zip(fields, pieces, strict=True):
                field[start : start + rows] = piece.reshape(rows, -1)
    named = dict(zip(("values", "scales", "offsets"), map(torch.from_numpy, fields), strict=False))
    return IntegerWeight(**named, inputs=inputs, group=form.group, bits=form.bits)  # type: ignore[arg-type]


def _rounded(blocks: Array, kind: Type) -> Fields:
    weights = gguf.dequantize(blocks, kind).reshape(-1, 32)
    return BLOCK_TYPES[Type.Q8_0].convert(gguf.quantize(weights, Type.Q8_0))
