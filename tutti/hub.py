"""A model's files, from a folder or from the hub.

huggingface_hub is imported where it is used, so that a stage that has loaded nothing yet stays small.
"""

import errno
import json
import logging
import os
import time
from pathlib import Path
from typing import Any

from tutti import downloads
from tutti.errors import SetupError

logger = logging.getLogger(__name__)

PIPELINE_INDEX = "model_index.json"
_DISK_ERRORS = (
    errno.ENOSPC,
    errno.EDQUOT,
    errno.EACCES,
    errno.EPERM,
    errno.EROFS,
    errno.ENOTDIR,
    errno.ENOENT,
)
_CACHE_REMEDY = "Set HF_HOME to a folder that can be written and has room"
_PROBE_SECONDS = 5
# How long the hub is taken to be as it was found, reachable or not.
_PROBE_VALID_SECONDS = 20
# For each model: when the hub was last probed, and whether it answered.
_probes: dict[str, tuple[float, bool]] = {}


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
        from huggingface_hub import try_to_load_from_cache

        if self.is_local:
            return self.get(filename)
        cached = try_to_load_from_cache(self.name, filename)
        return Path(cached) if isinstance(cached, str) else None

    def get(self, filename: str) -> Path:
        path = self.find(filename) if self.is_local else self._fetch(filename)
        if path is None:
            raise self.lacks(filename)
        return path

    def lacks(self, what: str) -> SetupError:
        from huggingface_hub import is_offline_mode

        uncached = ""
        if not self.is_local and is_offline_mode():
            uncached = ", or it is not in the cache and HF_HUB_OFFLINE is set"
        elif not _probes.pop(self.name, (0, True))[1]:  # Forgotten, so that the next load asks again.
            uncached = ", or it is not in the cache and the hub (HF_ENDPOINT) does not answer"
        return SetupError(
            f"The model {self.name} has no {what}{uncached}. "
            f"Check the name, or give {self._flag} a folder with all of the model's files."
        )

    def must_use_cache(self) -> bool:
        """Whether the model has been loaded before, and the hub does not answer now."""
        index = self._cached_index()
        # The index alone is fetched just to learn the model's family.
        if index is None or all(path == index for path in index.parent.iterdir()):
            return False
        probed_at, answers = _probes.get(self.name, (None, True))
        if probed_at is None or time.monotonic() - probed_at > _PROBE_VALID_SECONDS:
            answers = _hub_answers(self.name, index)
            _probes[self.name] = time.monotonic(), answers
        return not answers

    @property
    def is_local(self) -> bool:
        return self._folder is not None

    def read_json(self, filename: str, *, optional: bool = False) -> dict[str, Any]:
        """A JSON file's object; an empty one if the file is `optional` and absent."""
        path = self.find(filename) if optional else self.get(filename)
        return {} if path is None else read_json(path)

    def _fetch(self, filename: str, is_optional: bool = False) -> Path | None:
        from huggingface_hub import is_offline_mode
        from huggingface_hub.errors import RemoteEntryNotFoundError

        try:
            return self._cached_or_downloaded(filename, is_optional)
        except RemoteEntryNotFoundError:
            return None
        except Exception as error:
            # Offline, a file that is not cached looks the same as one that the model does not have.
            # Some mirrors also give the same answer for a missing file and for a missing model.
            if (is_offline_mode() or _status_of(error) == 404) and self._has_index():
                return None
            raise self._download_failed(error) from error

    def _cached_or_downloaded(self, filename: str, is_optional: bool = False) -> Path | None:
        from huggingface_hub import hf_hub_download, try_to_load_from_cache

        cached = try_to_load_from_cache(self.name, filename)
        if isinstance(cached, str):
            return Path(cached)
        # The cache also remembers some files that the hub does not have.
        if cached is not None or (is_optional and self.must_use_cache()):
            return None
        # A file fetched later must come from the same revision as those already here.
        revision = index.parent.name if (index := self._cached_index()) else None
        with downloads.counted() as bar:
            path = Path(hf_hub_download(self.name, filename, revision=revision, tqdm_class=bar))
        _probes[self.name] = time.monotonic(), True
        return path

    def _has_index(self) -> bool:
        try:
            return bool(self._cached_index() or self._cached_or_downloaded("config.json"))
        except Exception:
            return False

    def _cached_index(self) -> Path | None:
        """The file that says what the model is, in the cached revision's folder."""
        from huggingface_hub import try_to_load_from_cache

        found = (try_to_load_from_cache(self.name, name) for name in ("config.json", PIPELINE_INDEX))
        return next((Path(path) for path in found if isinstance(path, str)), None)

    def _download_failed(self, error: Exception) -> SetupError:
        reason, remedy = _explained(error)
        return SetupError(
            f"Could not download the model {self.name} ({reason}). "
            f"{remedy}, or give {self._flag} a folder that holds the model."
        )


def expanded(name: str) -> Path:
    """Unlike `Path.expanduser`, this does not raise where there is no home folder."""
    return Path(os.path.expanduser(name))  # noqa: PTH111


def cache_folder() -> Path:
    """For the files that Tutti builds itself. Raises OSError for a user who has no home folder."""
    root = expanded(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    if root.parts[:1] == ("~",):
        raise FileNotFoundError("This user has no home folder.")
    return root / "tutti"


def _hub_answers(name: str, index: Path) -> bool:
    """One short try. A download tries for half a minute, and for minutes if the hub is silent."""
    from huggingface_hub import get_hf_file_metadata, hf_hub_url, is_offline_mode

    try:
        get_hf_file_metadata(hf_hub_url(name, index.name, revision=index.parent.name), timeout=_PROBE_SECONDS)
    except Exception as error:
        if not is_offline_mode():
            reason = _explained(error)[0]
            logger.warning("the hub does not serve %s (%s), so only its cached files are used", name, reason)
        return False
    return True


def _explained(error: Exception) -> tuple[str, str]:
    """Why a download failed, and what to do. huggingface_hub has already retried temporary failures."""
    from huggingface_hub import constants, is_offline_mode
    from huggingface_hub.errors import HFValidationError

    cause, status = error.__cause__ or error, _status_of(error)
    words = next(iter(str(cause).strip().splitlines()), type(cause).__name__)[:200].rstrip(".")
    if isinstance(error, HFValidationError):
        return "that cannot be a name on the hub", "Check the name"
    if constants.HF_HUB_CACHE.startswith("~"):
        return "this user has no home folder for the cache", _CACHE_REMEDY
    if is_offline_mode():
        return "HF_HUB_OFFLINE is set", "Unset it for one start"
    if status == 429:
        return "the hub answered 429, too many requests", "Wait some minutes, set HF_TOKEN for a higher limit"
    if status and status < 500:
        return f"the hub answered {status}", "Check the name, set HF_TOKEN if the model is gated"
    if isinstance(error, OSError) and error.errno in _DISK_ERRORS:
        return words, _CACHE_REMEDY
    return words, "Check the network, set HF_ENDPOINT to a mirror, set HF_HUB_OFFLINE=1 to use the cache"


def _status_of(error: BaseException | None) -> int | None:
    from huggingface_hub.errors import HfHubHTTPError

    while error is not None and not isinstance(error, HfHubHTTPError):
        error = error.__cause__
    return None if error is None else error.response.status_code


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
