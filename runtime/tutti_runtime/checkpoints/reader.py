"""A checkpoint's tensors, read one at a time, with every name accounted for."""

import zipfile
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from tutti.errors import SetupError
from tutti.hub import ModelFiles, read_json
from tutti_runtime.checkpoints.quantized.weights import Weight

_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")


class Checkpoint:
    """`take` each tensor that the model needs, then call `finish`.

    A shard is downloaded when a tensor in it is first taken, so a stage fetches only its own.
    """

    def __init__(self, files: ModelFiles, filenames: tuple[str, ...] = _WEIGHT_FILES) -> None:
        self._files = files
        self._pickles: dict[str, Mapping[str, Tensor]] = {}
        self._shard_of = self._index(filenames)
        self._left = set(self._shard_of)
        self.bytes_taken = 0

    def __contains__(self, name: str) -> bool:
        return name in self._shard_of

    def count(self, name: str) -> int:
        """The number of numbered submodules under `name`, such as "model.layers"."""
        below = (key.removeprefix(f"{name}.") for key in self._shard_of if key.startswith(f"{name}."))
        return len({key.partition(".")[0] for key in below})

    def leave(self, wanted: Callable[[str], bool]) -> list[Path]:
        """Leaves those tensors for another engine to read, and returns the files that hold them."""
        names = set(filter(wanted, self._shard_of))
        self._left -= names
        return [self._files.get(shard) for shard in sorted({self._shard_of[name] for name in names})]

    def take(self, name: str, *shape: int | None) -> Tensor:
        """The tensor, on the host in its stored dtype. It must have `shape`, where None is any size."""
        if name not in self:
            raise SetupError(
                f"The model {self._files.name} lacks the weight {name}. "
                "Download it again, and check that its config.json belongs to these weights."
            )
        tensor = self._read(self._shard_of[name], name)
        sizes = zip(shape, tensor.shape, strict=False)
        if len(shape) != tensor.ndim or any(want not in (None, have) for want, have in sizes):
            raise SetupError(
                f"In the model {self._files.name}, {name} has the shape {list(tensor.shape)}, but its "
                f"config.json implies {list(shape)}. Check that the two belong together."
            )
        self._left.discard(name)
        self.bytes_taken += tensor.nbytes
        return tensor

    def take_weight(self, layer: str, outputs: int | None, inputs: int) -> Weight:
        """The weight of a linear layer or an embedding, which may be quantized."""
        return self.take(f"{layer}.weight", outputs, inputs)

    def finish(self, unused: Callable[[str], bool] = lambda name: False) -> None:
        """Fails on any tensor that was not taken, unless `unused` says that this stage has no use for it."""
        self._pickles.clear()
        if unexpected := sorted(name for name in self._left if not unused(name)):
            more = f" and {len(unexpected) - 3} more" if len(unexpected) > 3 else ""
            raise SetupError(
                f"The model {self._files.name} has unexpected weights: {', '.join(unexpected[:3])}{more}. "
                "Check that its config.json belongs to these weights, and that they are not quantized."
            )

    def _index(self, filenames: tuple[str, ...]) -> dict[str, str]:
        for filename in filenames:
            if self._files.find(filename):
                return dict.fromkeys(self._names(filename), filename)
            if index := self._files.find(f"{filename}.index.json"):
                return dict(read_json(index).get("weight_map", {}))
        raise self._files.lacks(f"{' or '.join(filenames)}, whole or sharded")

    def _names(self, shard: str) -> Iterable[str]:
        if not shard.endswith(".safetensors"):
            return self._pickle(shard)
        try:
            with safe_open(self._files.get(shard), "pt") as file:
                return list(file.keys())
        except SafetensorError as error:
            raise _damaged(self._files.get(shard), error) from error

    def _read(self, shard: str, name: str) -> Tensor:
        try:
            if not shard.endswith(".safetensors"):
                return self._pickle(shard)[name].clone()
            # A copy, with the file closed again: a mapping that stayed open would hold every page read.
            with safe_open(self._files.get(shard), "pt") as file:
                tensor: Tensor = file.get_tensor(name).clone()
                return tensor
        except (SafetensorError, KeyError) as error:
            raise _damaged(self._files.get(shard), error) from error

    def _pickle(self, shard: str) -> Mapping[str, Tensor]:
        if shard not in self._pickles:
            self._pickles[shard] = read_pickle(self._files.get(shard))
        return self._pickles[shard]


def read_pickle(path: Path) -> dict[Any, Any]:
    """A file of `torch.save`. It may hold tensors and plain values, and no code in it is run."""
    try:
        # Only the zip form, which torch has written since 1.6, can be mapped.
        content = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except Exception as error:  # A damaged pickle can raise nearly anything.
        # torch's own message is left out, because it advises loading the file unsafely.
        raise _damaged(path, "it is damaged, or holds code, which Tutti never runs") from error
    if not isinstance(content, dict):
        raise _damaged(path, "it holds no named tensors")
    return content


def _damaged(path: Path, error: Exception | str) -> SetupError:
    reason = str(error).strip().splitlines()[0][:120]
    return SetupError(
        f"{path} cannot be read as weights ({reason}). Download it again; in a git clone, run `git lfs pull`."
    )
