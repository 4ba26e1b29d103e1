"""A GGUF model as `ModelFiles`, with the config files that a checkpoint of transformers would have."""

import contextlib
import copy
import math
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from tutti.errors import SetupError
from tutti.gguf import config, selection
from tutti.gguf.header import MAGIC, Header, read_header
from tutti.hub import PIPELINE_INDEX, ModelFiles, expanded
from tutti.repositories.base import sizes_in

_HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+(/|$)")
_OTHER_WEIGHTS = (".safetensors", ".bin", ".pth", ".onnx")
# The bits of a weight once it is loaded, with its scales and offsets, by ggml's number for its type.
_LOADED_BITS = {0: 16, 1: 16, 30: 16, 2: 4.5, 3: 6, 7: 10, 10: 8, 11: 6, 12: 6, 13: 10, 14: 10, 23: 9}
_USUAL_LOADED_BITS = 8.5


class GgufFiles(ModelFiles):
    """Only the headers are read here. The weights are downloaded when one of `shards` is asked for."""

    def __init__(self, name: str, home: ModelFiles, filename: str) -> None:
        """`name` is what the user gave. `home` is the folder or repository that has the file."""
        self.name, self._flag = name, "--model"
        self._home, self._folder = home, home._folder
        self.shards = selection.parts_of(filename)
        self.header = self._joined_header()
        self._documents = {
            "config.json": (model := config.model_config(self.header)),
            "generation_config.json": config.generation_config(self.header),
        }
        self.tensor_names = config.tensor_names(self.header, model)

    @property
    def weight_bytes(self) -> int:
        """About how much memory the loaded weights take."""
        tensors = self.header.tensors.values()
        return int(
            sum(math.prod(x.shape) * _LOADED_BITS.get(x.type, _USUAL_LOADED_BITS) for x in tensors) / 8
        )

    def download(self) -> dict[str, Path]:
        """Each shard's path. The header may have been fetched long before, from an earlier upload."""
        paths = {shard: self.get(shard) for shard in self.shards}
        if not self.is_local and self._joined_header().tensors != self.header.tensors:
            raise self.header.error("has changed on the hub since its header was read", "Start it again.")
        return paths

    def find(self, filename: str) -> Path | None:
        return self._home.get(filename) if filename in self.shards else None

    def at_hand(self, filename: str) -> Path | None:
        return self._home.at_hand(filename) if filename in self.shards else None

    def listing(self, refresh: bool = False) -> dict[str, int]:
        if self.is_local:
            return {shard: self.get(shard).stat().st_size for shard in self.shards}
        return {name: size for name, size in self._home.listing(refresh).items() if name in self.shards}

    def first_bytes(self, filename: str, count: int) -> bytes:
        return self._home.first_bytes(filename, count)

    def read_json(self, filename: str, *, optional: bool = False) -> dict[str, Any]:
        if filename in self._documents:
            return copy.deepcopy(self._documents[filename])
        return super().read_json(filename, optional=optional)

    def _fetch(self, filename: str, is_optional: bool = False) -> Path | None:
        return self.find(filename)

    def _joined_header(self) -> Header:
        """The first part has the keys, and each part lists its own tensors."""
        home = self._home
        parts = [read_header(f"{home.name}/{shard}", shard, home.first_bytes) for shard in self.shards]
        header = Header(self.name, parts[0].keys, {k: v for part in parts for k, v in part.tensors.items()})
        if (count := header.get("split.count", int, 1)) > len(parts):
            remedy = f"Keep all parts in one folder, under names that end as in -00001-of-{count:05}.gguf."
            raise header.error(f"is one of {count} parts (split.count)", remedy)
        return header


def open_gguf(name: str, *, search: bool = False) -> GgufFiles | None:
    """None if `name` is not a GGUF model.

    It may be a file, a folder or OWNER/REPOSITORY, either of those two with :TAG, or OWNER/REPOSITORY/FILE.
    A repository's files are listed only if its name says GGUF, or with `search`.
    """
    path = expanded(name)
    if path.is_file():
        is_gguf = selection.is_gguf_name(name) or _has_magic(path)
        return GgufFiles(name, ModelFiles(str(path.absolute().parent)), path.name) if is_gguf else None
    where, _, tag = name.rpartition(":") if ":" in name and not path.is_dir() else (name, "", "")
    if expanded(where).is_dir():
        return _in_folder(name, where, tag)
    if selection.is_gguf_name(name):
        if not _HUB_NAME.match(where) or (not tag and expanded(where.partition("/")[0]).is_dir()):
            raise SetupError(f"There is no file {name}. Check the path, or give OWNER/REPOSITORY:TAG.")
        if name.count("/") > 1 and not tag:
            owner, repository, filename = name.split("/", 2)
            return GgufFiles(name, ModelFiles(f"{owner}/{repository}"), filename)
    if where.count("/") == 1 and (tag or search or "gguf" in where.lower()):
        return _in_repository(name, ModelFiles(where), tag)
    return None


def _in_folder(name: str, where: str, tag: str) -> GgufFiles | None:
    folder = expanded(where)
    at_top = sizes_in(folder, "*")
    if not tag and _is_other_checkpoint(at_top):
        return None
    # Publishers put the parts of each large model in a folder of their own.
    found = [file for file in at_top | sizes_in(folder, "*/*") if selection.is_gguf_name(file)]
    found = found or [file for file in at_top if _has_magic(folder / file)]
    home = ModelFiles(where)
    if not found and tag:
        raise home.lacks("GGUF file")
    return GgufFiles(name, home, selection.choose(where, found, tag, is_folder=True)) if found else None


def _in_repository(name: str, home: ModelFiles, tag: str) -> GgufFiles | None:
    listing = _listing(home)
    try:
        return _among(listing, name, home, tag)
    except SetupError:
        # The listing may be an old one, from before the file was added or renamed.
        if (latest := _listing(home, refresh=True)) == listing:
            raise
    return _among(latest, name, home, tag)


def _listing(home: ModelFiles, refresh: bool = False) -> dict[str, int]:
    try:
        return home.listing(refresh)
    except SetupError as error:
        remedy = f"If a mirror lists no files, name a GGUF file as {home.name}/FILE.gguf."
        raise SetupError(f"{error.message} {remedy}") from error


def _among(filenames: Collection[str], name: str, home: ModelFiles, tag: str) -> GgufFiles | None:
    found = list(filter(selection.is_gguf_name, filenames))
    if not tag and (not found or _is_other_checkpoint(filenames)):
        return None
    if not found:
        raise SetupError(
            f"The model {home.name} has no GGUF file, which :{tag} would choose. Leave that out."
        )
    return GgufFiles(name, home, selection.choose(home.name, found, tag, is_folder=False))


def _is_other_checkpoint(filenames: Collection[str]) -> bool:
    has_weights = any(file.endswith(_OTHER_WEIGHTS) and "/" not in file for file in filenames)
    return PIPELINE_INDEX in filenames or ("config.json" in filenames and has_weights)


def _has_magic(path: Path) -> bool:
    with contextlib.suppress(OSError), path.open("rb") as file:
        return file.read(len(MAGIC)) == MAGIC
    return False
