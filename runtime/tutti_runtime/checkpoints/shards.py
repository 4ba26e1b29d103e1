"""The files that hold a checkpoint's tensors: safetensors or torch's own, whole or sharded."""

import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from tutti.errors import SetupError
from tutti.hub import ModelFiles, read_json


class Shards:
    """A shard is downloaded when a tensor in it is first read, so a stage fetches only its own."""

    def __init__(self, files: ModelFiles, filenames: tuple[str, ...]) -> None:
        self._files = files
        self._open: dict[str, Any] = {}
        self.shard_of = self._index(filenames)

    def read(self, name: str) -> Tensor:
        shard = self.shard_of[name]
        try:
            file = self._opened(shard)
            tensor: Tensor = file[name].clone() if isinstance(file, dict) else file.get_tensor(name)
        except (SafetensorError, KeyError) as error:
            raise _damaged(self._files.get(shard), f"{name}: {error}") from error
        return tensor

    def close(self) -> None:
        self._open.clear()

    def _index(self, filenames: tuple[str, ...]) -> Mapping[str, str]:
        for filename in filenames:
            if self._files.find(filename):
                return dict.fromkeys(self._opened(filename).keys(), filename)
            if index := self._files.find(f"{filename}.index.json"):
                return dict(read_json(index).get("weight_map", {}))
        raise self._files.lacks(f"{' or '.join(filenames[:2])}, whole or sharded")

    def _opened(self, shard: str) -> Any:
        if shard not in self._open:
            path = self._files.get(shard)
            try:
                # Not mapped: a mapping that stayed open would hold every page that was read.
                is_safe = shard.endswith(".safetensors")
                self._open[shard] = safe_open(path, "pt", backend="pread") if is_safe else read_pickle(path)
            except SafetensorError as error:
                raise _damaged(path, error) from error
        return self._open[shard]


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
    reason = str(error).strip().splitlines()[0][:200]
    return SetupError(
        f"{path} cannot be read as weights ({reason}). Download it again; in a git clone, run `git lfs pull`."
    )
