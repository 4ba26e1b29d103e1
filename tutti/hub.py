"""A model's files, from a folder or from the hub."""

import errno
import json
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download, is_offline_mode, try_to_load_from_cache
from huggingface_hub.errors import HfHubHTTPError, HFValidationError, RemoteEntryNotFoundError

from tutti.errors import SetupError

_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EROFS, errno.ENOTDIR)


class ModelFiles:
    """Fetches each file when it is first asked for, so a stage downloads only what it uses.

    A cached file is used without asking the hub. So start-up is fast, with or without a network, and a
    running deployment stays on the revision that it began with.
    """

    def __init__(self, name: str, flag: str = "--model") -> None:
        """`flag` is the flag that names this model, for error messages."""
        self.name = name
        self._flag = flag
        path = Path(name).expanduser()
        self._folder = path if path.is_dir() else None
        if self._folder is None and (
            path.exists() or name.startswith((".", "/", "~")) or name.count("/") > 1
        ):
            raise SetupError(f"{name} is not a folder. Give {flag} a model's folder, or its name on the hub.")

    def find(self, filename: str) -> Path | None:
        """The file's path on this machine, or None if the model has no such file."""
        if self._folder is not None:
            path = self._folder / filename
            return path if path.is_file() else None
        try:
            return self._fetch(filename)
        except RemoteEntryNotFoundError:
            return None
        except Exception as error:
            # Offline, a file that is not cached looks the same as one that the model does not have.
            # Some mirrors also give the same answer for a missing file and for a missing model.
            if (is_offline_mode() or _status_of(error) == 404) and self._has_config():
                return None
            raise self._download_failed(error) from error

    def get(self, filename: str) -> Path:
        path = self.find(filename)
        if path is None:
            raise self.lacks(filename)
        return path

    def lacks(self, what: str) -> SetupError:
        offline = ", or it is not in the cache and HF_HUB_OFFLINE is set" if is_offline_mode() else ""
        return SetupError(
            f"The model {self.name} has no {what}{'' if self.is_local else offline}. "
            f"Check the name, or give {self._flag} a folder with all of the model's files."
        )

    @property
    def is_local(self) -> bool:
        return self._folder is not None

    def read_json(self, filename: str, *, optional: bool = False) -> dict[str, Any]:
        """A JSON file's object; an empty one if the file is `optional` and absent."""
        path = self.find(filename) if optional else self.get(filename)
        return {} if path is None else read_json(path)

    def _fetch(self, filename: str) -> Path | None:
        cached = try_to_load_from_cache(self.name, filename)
        if isinstance(cached, str):
            return Path(cached)
        if cached is not None:  # The cache remembers that the hub has no such file.
            return None
        # A file fetched later must come from the same revision as those already here.
        return Path(hf_hub_download(self.name, filename, revision=self._revision()))

    def _has_config(self) -> bool:
        try:
            return self._fetch("config.json") is not None
        except Exception:
            return False

    def _revision(self) -> str | None:
        config = try_to_load_from_cache(self.name, "config.json")
        return Path(config).parent.name if isinstance(config, str) else None

    def _download_failed(self, error: Exception) -> SetupError:
        reason, remedy = _explained(error)
        return SetupError(
            f"Could not download the model {self.name} ({reason}). "
            f"{remedy}, or give {self._flag} a folder that holds the model."
        )


def _explained(error: Exception) -> tuple[str, str]:
    """Why a download failed, and what to do. huggingface_hub has already retried temporary failures."""
    cause, status = error.__cause__ or error, _status_of(error)
    words = next(iter(str(cause).strip().splitlines()), type(cause).__name__)[:200].rstrip(".")
    if isinstance(error, HFValidationError):
        return "that cannot be a name on the hub", "Check the name"
    if is_offline_mode():
        return "HF_HUB_OFFLINE is set", "Unset it for one start"
    if status == 429:
        return "the hub answered 429, too many requests", "Wait some minutes, set HF_TOKEN for a higher limit"
    if status and status < 500:
        return f"the hub answered {status}", "Check the name, set HF_TOKEN if the model is gated"
    if isinstance(error, OSError) and error.errno in _DISK_ERRORS:
        return words, "Set HF_HOME to a folder that can be written and has room"
    return words, "Check the network, set HF_ENDPOINT to a mirror, set HF_HUB_OFFLINE=1 to use the cache"


def _status_of(error: BaseException | None) -> int | None:
    while error is not None and not isinstance(error, HfHubHTTPError):
        error = error.__cause__
    return None if error is None else error.response.status_code


class BareWeights(ModelFiles):
    """A file of weights with no config, on this machine or as OWNER/REPOSITORY/FILE on the hub.

    Its tokenizer comes from the same folder, or from ../model, or else from the hub model `sibling`.
    """

    def __init__(self, name: str, sibling: str) -> None:
        self.name, self._flag = name, "--model"
        path = Path(name).expanduser()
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


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())  # From bytes, json accepts a BOM and UTF-16.
    except ValueError as error:
        raise SetupError(f"{path} is not valid JSON ({error}). Mend it, or download it again.") from error
    if not isinstance(content, dict):
        raise SetupError(f"{path} must hold a JSON object. Mend it, or download it again.")
    return content
