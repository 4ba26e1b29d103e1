"""A model's files, from a folder or from a hub.

A hub's client is imported where it is used, so that a stage that has loaded nothing yet stays small.
"""

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tutti.errors import SetupError, quoted
from tutti.repositories.base import USE_MODELSCOPE, Repository, sizes_in
from tutti.settings import switch

PIPELINE_INDEX = "model_index.json"


class ModelFiles:
    """Fetches each file when it is first asked for, so a stage downloads only what it uses.

    A cached file is used without asking the hub. So start-up is fast, with or without a network, and a
    running deployment stays on the revision that it began with.
    """

    def __init__(self, name: str, flag: str = "--model") -> None:
        """`flag` is the flag that names this model, for error messages."""
        self.name = name
        self._flag = flag
        path = expanded(name)
        self._folder = path if path.is_dir() else None
        if self._folder is None and (
            path.exists() or name.startswith((".", "/", "~")) or name.count("/") > 1
        ):
            raise SetupError(f"{name} is not a folder. Give {flag} a model's folder, or its name on the hub.")

    def find(self, filename: str) -> Path | None:
        """The file's path on this machine, or None if the model has no such file.

        A model that has been loaded before does not wait for a hub that is down: what it lacks is absent.
        """
        if self._folder is not None:
            path = self._folder / filename
            return path if path.is_file() else None
        return self._fetch(filename, is_optional=True)

    def at_hand(self, filename: str) -> Path | None:
        """The file's path, if it needs no download."""
        return self.get(filename) if self.is_local else self._repository.cached(filename)

    def get(self, filename: str) -> Path:
        path = self.find(filename) if self.is_local else self._fetch(filename)
        if path is None:
            raise self.lacks(filename)
        return path

    def listing(self, refresh: bool = False) -> dict[str, int]:
        """Each file's size in bytes, by its name. The hub is asked once, and again only with `refresh`."""
        if self._folder is not None:
            return sizes_in(self._folder)
        with self._explaining_failure():
            return self._repository.listing(refresh)

    def first_bytes(self, filename: str, count: int) -> bytes:
        """A file's start, such as its header, without a download of the rest."""
        if path := self.at_hand(filename):
            try:
                with path.open("rb") as file:
                    return file.read(count)
            except OSError as error:
                raise SetupError(
                    f"{path} cannot be read ({error.strerror}). Check its permissions."
                ) from error
        with self._explaining_failure():
            return self._repository.first_bytes(filename, count)

    def lacks(self, what: str) -> SetupError:
        reason = "" if self.is_local else self._repository.why_uncached()
        uncached = reason and f", or it is not in the cache and {reason}"
        return SetupError(
            f"The model {self.name} has no {what}{uncached}. "
            f"Check the name, or give {self._flag} a folder with all of the model's files."
        )

    def must_use_cache(self) -> bool:
        """Whether the model has been loaded before, and the hub does not answer now."""
        return not self.is_local and self._repository.must_use_cache()

    @property
    def is_local(self) -> bool:
        return self._folder is not None

    def read_json(self, filename: str, *, optional: bool = False) -> dict[str, Any]:
        """A JSON file's object; an empty one if the file is `optional` and absent."""
        path = self.find(filename) if optional else self.get(filename)
        return {} if path is None else read_json(path)

    @property
    def _repository(self) -> Repository:
        if uses_modelscope():
            from tutti.repositories.modelscope import ModelScopeRepository

            return ModelScopeRepository(self.name)
        from tutti.repositories.hugging_face import HuggingFaceRepository

        return HuggingFaceRepository(self.name)

    def _fetch(self, filename: str, is_optional: bool = False) -> Path | None:
        with self._explaining_failure():
            return self._repository.fetch(filename, is_optional)

    @contextlib.contextmanager
    def _explaining_failure(self) -> Iterator[None]:
        repository = self._repository
        try:
            yield
        except Exception as error:
            reason, remedy = repository.explain(error)
            raise SetupError(
                f"Could not download the model {self.name} ({reason}). "
                f"{remedy}, or give {self._flag} a folder that holds the model."
            ) from error


def uses_modelscope() -> bool:
    """Machines in China are often set up for vLLM already, so its variable counts if Tutti's is not set."""
    if not (text := os.environ.get(USE_MODELSCOPE, "").strip()):
        return os.environ.get("VLLM_USE_MODELSCOPE", "").strip().lower() in ("1", "true")
    try:
        return switch(text)
    except ValueError as error:
        raise SetupError(f"{USE_MODELSCOPE} is {quoted(text)}: {error}.") from error


def expanded(name: str) -> Path:
    """Unlike `Path.expanduser`, this does not raise where there is no home folder."""
    return Path(os.path.expanduser(name))  # noqa: PTH111


def cache_folder() -> Path:
    """For the files that Tutti builds itself. Raises OSError for a user who has no home folder."""
    root = expanded(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    if root.parts[:1] == ("~",):
        raise FileNotFoundError("This user has no home folder.")
    return root / "tutti"


class BareWeights(ModelFiles):
    """A file of weights with no config, on this machine or as OWNER/REPOSITORY/FILE on the hub.

    Its tokenizer comes from the same folder, or from ../model, or else from the hub model `sibling`.
    """

    def __init__(self, name: str, sibling: str) -> None:
        self.name, self._flag = name, "--model"
        path = expanded(name)
        self._filename = path.name
        home = str(path.resolve().parent) if path.exists() else str(path.parent)
        self._home = ModelFiles(home)
        self._folder = self._home._folder
        nearby = [folder for folder in (Path(home), Path(home).parent / "model") if path.exists()]
        self._other_files = ModelFiles(
            next((str(f) for f in nearby if (f / "tokenizer.json").exists()), sibling)
        )

    def find(self, filename: str) -> Path | None:
        if filename == "pytorch_model.bin":
            return self._home.get(self._filename)
        if filename == "config.json" or "safetensors" in filename:
            return None
        return self._other_files.find(filename)

    def _fetch(self, filename: str, is_optional: bool = False) -> Path | None:
        return self.find(filename)


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())  # From bytes, json accepts a BOM and UTF-16.
    except ValueError as error:
        raise SetupError(f"{path} is not valid JSON ({error}). Mend it, or download it again.") from error
    if not isinstance(content, dict):
        raise SetupError(f"{path} must hold a JSON object. Mend it, or download it again.")
    return content
