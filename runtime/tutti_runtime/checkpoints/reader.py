"""A checkpoint's tensors, read one at a time, with every name accounted for."""

from collections.abc import Callable
from pathlib import Path

from torch import Tensor

from tutti.errors import SetupError
from tutti.gguf.files import GgufFiles
from tutti.hub import ModelFiles
from tutti.quantization import MODELSLIM_SUFFIXES, read_quantization
from tutti_runtime.checkpoints.quantized.tensors import LayerTensors, StoredTensors
from tutti_runtime.checkpoints.quantized.weights import Weight
from tutti_runtime.checkpoints.shards import Shards
from tutti_runtime.checkpoints.shards import read_pickle as read_pickle
from tutti_runtime.checkpoints.source_file import SourceFile

_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
_MODELSLIM_FILES = (
    "quant_model_weights.safetensors",
    *(f"quant_model_weight_{suffix}.safetensors" for suffix in MODELSLIM_SUFFIXES),
    "quant_model_weight.safetensors",
)


class Checkpoint:
    """`take` each tensor that the model needs, then call `finish`.

    Whatever the format calls a quantized layer's tensors, here the layer has a `weight` and maybe a `bias`.
    """

    def __init__(self, files: ModelFiles, filenames: tuple[str, ...] = _WEIGHT_FILES) -> None:
        self._files = files
        may_be_quantized = any(name.endswith(".safetensors") for name in filenames)
        # A format that Tutti cannot read fails only at a quantized layer, since vLLM may be given those.
        self.quantization = read_quantization(files, strict=False) if may_be_quantized else None
        if self.quantization and self.quantization.format == "modelslim":
            filenames = (*_MODELSLIM_FILES, *filenames)
        self._stored = _stored_tensors(files, filenames)
        self.shards = set(self._stored.shard_of.values())
        # A folder may be replaced during the load, so its files are noted now. A hub's never are.
        found = {shard: files.find(shard) for shard in self.shards if files.is_local}
        self._sources = {shard: SourceFile(path) for shard, path in found.items() if path}
        self._tensors = LayerTensors(self._stored, self.quantization, files.name)
        self._left = set(self._tensors.names)
        self.bytes_taken = 0

    def __contains__(self, name: str) -> bool:
        return name in self._tensors.names

    def count(self, name: str) -> int:
        """The number of numbered submodules under `name`, such as "model.layers"."""
        below = (key.removeprefix(f"{name}.") for key in self._tensors.names if key.startswith(f"{name}."))
        return len({key.partition(".")[0] for key in below})

    def leave(self, wanted: Callable[[str], bool]) -> list[Path]:
        """Leaves those tensors for another engine to read, and returns the files that hold them."""
        names = set(filter(wanted, self._tensors.names))
        self._left -= names
        return [self._files.get(shard) for shard in sorted(set().union(*map(self._tensors.shards, names)))]

    def take(self, name: str, *shape: int | None) -> Tensor:
        """The tensor, on the host in its stored dtype. It must have `shape`, where None is any size.

        A quantized weight is widened to float32.
        """
        found = self._take(name, shape)
        return found if isinstance(found, Tensor) else found.dequantized()

    def take_weight(self, layer: str, outputs: int | None, inputs: int) -> Weight:
        """The weight of a linear layer or an embedding, which may be quantized."""
        take = self._take if self.quantization else lambda name, shape: self.take(name, *shape)
        return take(f"{layer}.weight", (outputs, inputs))

    def take_bias(self, layer: str, outputs: int, *, required: bool) -> Tensor | None:
        """A layer's bias. Quantization can give one to a layer whose architecture has none."""
        name = f"{layer}.bias"
        if not required and not (self.quantization and name in self):
            return None
        bias = self.take(name, outputs)
        return bias if required or bias.any() else None

    def skip_weight(self, layer: str) -> None:
        """Accounts for a weight that the caller has from elsewhere, without reading it."""
        self._left.discard(f"{layer}.weight")

    def sources(self, layer: str) -> list[SourceFile]:
        """The files that hold a layer's weight."""
        self._require(name := f"{layer}.weight")
        shards = sorted(self._tensors.shards(name))
        self._sources |= {x: SourceFile(self._files.get(x)) for x in shards if x not in self._sources}
        return [self._sources[shard] for shard in shards]

    def shards_to_download(self) -> int:
        others = () if self._files.is_local else self.shards - self._sources.keys()
        return sum(not self._files.at_hand(shard) for shard in others)

    def finish(self, unused: Callable[[str], bool] = lambda name: False) -> None:
        """Fails on any tensor that was not taken, unless `unused` says that this stage has no use for it."""
        unexpected = [x for x in sorted(self._left) if not unused(x) and not self._is_zero_bias(x)]
        if isinstance(self._stored, Shards):
            self._stored.close()
        if unexpected:
            more = f" and {len(unexpected) - 3} more" if len(unexpected) > 3 else ""
            raise SetupError(
                f"The model {self._files.name} has unexpected weights: {', '.join(unexpected[:3])}{more}. "
                "Check that its config.json belongs to these weights."
            )

    def _take(self, name: str, shape: tuple[int | None, ...]) -> Weight:
        self._require(name)
        found = self._tensors.read(name)
        sizes = zip(shape, found.shape, strict=False)
        if len(shape) != len(found.shape) or any(want not in (None, have) for want, have in sizes):
            raise SetupError(
                f"In the model {self._files.name}, {name} has the shape {list(found.shape)}, but its "
                f"config.json implies {list(shape)}. Check that the two belong together."
            )
        self._left.discard(name)
        self.bytes_taken += found.nbytes
        return found

    def _require(self, name: str) -> None:
        if name in self:
            return
        remedy = "Download it again, and check that its config.json belongs to these weights."
        part = name.partition(".")[0]
        if self.count("thinker") and not self.count(part):
            remedy = f"This edition has no {part}. Serve it with --text-only, or choose a whole edition."
        raise SetupError(f"The model {self._files.name} lacks the weight {name}. {remedy}")

    def _is_zero_bias(self, name: str) -> bool:
        """AutoGPTQ and ModelSlim write such a bias for layers and norms that have none."""
        return bool(self.quantization) and name.endswith(".bias") and not self.take(name, None).any()


def _stored_tensors(files: ModelFiles, filenames: tuple[str, ...]) -> StoredTensors:
    if not isinstance(files, GgufFiles):
        return Shards(files, filenames)
    # Only here, since `make check-gpu` runs without the gguf library.
    from tutti_runtime.checkpoints.quantized.gguf_tensors import GgufTensors

    return GgufTensors(files)
