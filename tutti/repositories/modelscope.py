"""A repository on ModelScope, with the variables, routes and cache layout of ModelScope's own client.

That client is not used: it sends a lasting id and a description of the machine with each request, and may
turn to a second site. This follows the source of modelscope-hub 0.5, and has not met the real service.
"""

import contextlib
import functools
import hashlib
import json
import logging
import os
import re
import time
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from typing import Any

import httpx
from filelock import FileLock
from huggingface_hub import is_offline_mode

from tutti import __version__, downloads
from tutti.errors import SetupError, quoted
from tutti.repositories.base import MODELSCOPE_NAMES, Repository, first_line, is_disk_error, start_of
from tutti.settings import listed

logger = logging.getLogger(__name__)

# Where the models that Tutti names by itself are published there, if not under the same name.
_NAMES = {
    "openai/whisper-*": "openai-mirror/*",
    "jingyaogong/*": "gongjy/*",
    "FunAudioLLM/SenseVoiceSmall": "gongjy/*",
    "funasr/campplus": "gongjy/*",
    "kyutai/mimi": "gongjy/*",
}
_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_REVISION = "master"
_TIMEOUT = httpx.Timeout(60, connect=10)
# A download goes on from where it broke off. These are the pauses after tries in a row that get no further.
_PAUSES = (0, 1, 2, 4, 8)
_DOWN_FOR_SECONDS = 20
# For each model whose listing failed: when it did.
_failures: dict[str, float] = {}


class _Refused(Exception):
    """Its arguments are the reason and the remedy."""


class ModelScopeRepository(Repository):
    def __init__(self, name: str) -> None:
        super().__init__(_name_there(name))
        self._root = Path(os.path.expanduser(os.environ.get("MODELSCOPE_CACHE") or "~/.cache/modelscope"))  # noqa: PTH111

    def cached(self, filename: str) -> Path | None:
        path = self._snapshot() / filename
        # Path's `is_file` raises without permission.
        return path if _is_inside(filename) and os.path.isfile(path) else None  # noqa: PTH113

    def fetch(self, filename: str, is_optional: bool) -> Path | None:
        if path := self.cached(filename):
            return path
        if is_optional and not self._may_exist(filename):
            return None
        entry = self._entries_beside(filename, refresh=True).get(filename)
        return None if entry is None else self._download(filename, entry)

    def must_use_cache(self) -> bool:
        is_down = time.monotonic() - _failures.get(self.name, -_DOWN_FOR_SECONDS) < _DOWN_FOR_SECONDS
        return (is_offline_mode() or is_down) and any(self._snapshot().glob("*"))

    def why_uncached(self) -> str:
        if is_offline_mode():
            return "HF_HUB_OFFLINE is set"
        return "ModelScope does not answer" if _failures.pop(self.name, None) else ""

    def explain(self, error: Exception) -> tuple[str, str]:
        if isinstance(error, _Refused):
            return error.args[0], error.args[1]
        if is_disk_error(error):
            return first_line(error), "Set MODELSCOPE_CACHE to a folder that can be written and has room"
        if not isinstance(error, httpx.HTTPStatusError):
            return f"ModelScope: {first_line(error)}", "Check the network and MODELSCOPE_ENDPOINT"
        reason = f"ModelScope answered {error.response.status_code} for {self.name}"
        if _is_temporary(error):
            return reason, "Try again in some minutes"
        if error.response.status_code == httpx.codes.NOT_FOUND:
            return reason, f"Check the name. If it has another there, set {MODELSCOPE_NAMES}=NAME=OTHER"
        return reason, "Set MODELSCOPE_API_TOKEN to the token of an account that may read it"

    def _snapshot(self) -> Path:
        """The client keeps using a folder that an older version of it has made."""
        older = (self._root / models / self.name.replace(".", "___") for models in ("models", "hub/models"))
        current = self._root / "models" / self.name.replace("/", "--") / "snapshots" / _REVISION
        return next((folder for folder in older if any(folder.glob("*"))), current)

    def _notes_folder(self) -> Path:
        return self._root / ".tutti" / self.name.replace("/", "--")

    def _download_listing(self) -> dict[str, int]:
        return {name: entry["Size"] for name, entry in self._list(Recursive="True").items()}

    def _download_start(self, filename: str, count: int) -> bytes:
        with self._get("repo", {"Range": f"bytes=0-{count - 1}"}, FilePath=filename) as response:
            return start_of(response.iter_bytes(), count)

    def _may_exist(self, filename: str) -> bool:
        """A model that ModelScope's client has downloaded starts without the hub too."""
        if self.must_use_cache() and not self._note(f"folder/{_folder_of(filename)}").exists():
            return False
        try:
            return filename in self._entries_beside(filename)
        except (httpx.HTTPError, _Refused) as error:
            _failures[self.name] = time.monotonic()
            if not self.must_use_cache():
                raise
            logger.warning("only the cached files of %s are used (%s)", self.name, self.explain(error)[0])
            return False

    def _entries_beside(self, filename: str, refresh: bool = False) -> dict[str, Any]:
        """Only its own folder is listed: a listing ends at 3,000 entries, and Piper's voices have more."""
        folder = _folder_of(filename)

        def download() -> bytes:
            try:
                return json.dumps(self._list(Recursive="False", Root=folder)).encode()
            except httpx.HTTPStatusError as error:
                if not folder or error.response.status_code != httpx.codes.NOT_FOUND:
                    raise
                self._entries_beside("")  # It raises if the whole model is missing.
                return b"{}"

        return dict(json.loads(self._remembered(f"folder/{folder}", download, refresh)))

    def _list(self, **query: str) -> dict[str, Any]:
        with self._get("repo/files", {}, **query) as response:
            content = response.read()
        try:
            entries = json.loads(content)["Data"]["Files"] or ()
            files = (entry for entry in entries if entry["Type"] != "tree")
            return {file["Path"]: {"Size": int(file["Size"]), "Sha256": file.get("Sha256")} for file in files}
        except (ValueError, LookupError, TypeError):
            reason = (
                f"ModelScope's answer is no list of files: {quoted(content.decode(errors='replace'), 120)}"
            )
            raise _Refused(reason, "Check the name and MODELSCOPE_ENDPOINT") from None

    def _download(self, filename: str, entry: dict[str, Any]) -> Path:
        if not _is_inside(filename):
            raise _Refused(f"{quoted(filename)} is outside the model's folder", "Choose another model")
        target = self._snapshot() / filename
        partial = self._note(f"partial/{filename}/{entry}")
        for folder in (target.parent, partial.parent):
            folder.mkdir(parents=True, exist_ok=True)
        # Stages that start together need the same files.
        with FileLock(partial.with_suffix(".lock")), downloads.counted() as bar:
            if target.is_file():
                return target
            partial.touch()
            progress = {"total": entry["Size"], "initial": partial.stat().st_size, "unit": "B"}
            with bar(desc=target.name, unit_scale=True, disable=None, leave=False, **progress) as shown:
                self._complete(filename, partial, entry["Size"], shown)
            if not _is_intact(partial, entry):
                partial.unlink()
                raise _Refused(f"{filename} differs from the checksum that ModelScope lists", "Try again")
            return partial.replace(target)

    def _complete(self, filename: str, partial: Path, size: int, bar: Any) -> None:
        furthest, pauses = 0, iter(_PAUSES)
        while (done := partial.stat().st_size) < size:
            try:
                self._append(filename, partial, done, bar)
                if partial.stat().st_size < size:  # Some proxies end a broken answer as if it were whole.
                    raise httpx.ReadError(f"{filename} ends early")
            except httpx.HTTPError as error:
                if (reached := partial.stat().st_size) > furthest:
                    furthest, pauses = reached, iter(_PAUSES)
                if not _is_temporary(error) or (pause := next(pauses, None)) is None:
                    raise
                time.sleep(pause)

    def _append(self, filename: str, partial: Path, done: int, bar: Any) -> None:
        headers = {"Range": f"bytes={done}-"} if done else {}
        with self._get("repo", headers, FilePath=filename) as response, partial.open("ab") as file:
            if response.status_code != httpx.codes.PARTIAL_CONTENT:
                file.truncate(0)
                bar.update(-done)
            for chunk in response.iter_bytes():
                bar.update(file.write(chunk))

    @contextlib.contextmanager
    def _get(self, route: str, headers: dict[str, str], **query: str) -> Iterator[httpx.Response]:
        if not _NAME.fullmatch(self.name):
            raise _Refused("that cannot be a name on ModelScope", "Check the name")
        if is_offline_mode():
            raise _Refused("HF_HUB_OFFLINE is set", "Unset it for one start")
        if self._root.parts[:1] == ("~",):
            raise _Refused("this user has no home folder for the cache", "Set MODELSCOPE_CACHE to a folder")
        if token := os.environ.get("MODELSCOPE_API_TOKEN", "").strip():
            # httpx passes neither of these on to the storage host that a download is redirected to.
            headers = headers | {"Authorization": f"Bearer {token}", "Cookie": f"m_session_id={token}"}
        url = f"{_endpoint()}/api/v1/models/{self.name}/{route}"
        params = {"Revision": _REVISION} | {name: value for name, value in query.items() if value}
        with _client().stream("GET", url, params=params, headers=headers) as response:
            yield response.raise_for_status()


@functools.cache
def _client() -> httpx.Client:
    # A range of a compressed answer would count other bytes than those of the file.
    headers = {"User-Agent": f"tutti/{__version__}", "Accept-Encoding": "identity"}
    return httpx.Client(headers=headers, timeout=_TIMEOUT, follow_redirects=True)


def _endpoint() -> str:
    given = (os.environ.get(name, "").strip() for name in ("MODELSCOPE_ENDPOINT", "MODELSCOPE_DOMAIN"))
    endpoint = next(filter(None, given), "modelscope.cn").rstrip("/")
    return endpoint if "://" in endpoint else f"https://{endpoint}"


def _name_there(name: str) -> str:
    pairs = [item.partition("=") for item in listed(os.environ.get(MODELSCOPE_NAMES, ""))]
    given = {ours.strip(): theirs.strip() for ours, _, theirs in pairs}
    if not all(map(_NAME.fullmatch, given.values())):
        raise SetupError(f"{MODELSCOPE_NAMES} must be as OWNER/MODEL=OWNER/MODEL, with commas between.")
    usual = next((there for pattern, there in _NAMES.items() if fnmatchcase(name, pattern)), name)
    return given.get(name, usual.replace("*", name.partition("/")[2]))


def _is_inside(filename: str) -> bool:
    """Names come from the hub, in its listings and in a checkpoint's index."""
    return not filename.startswith("/") and ".." not in PurePosixPath(filename).parts


def _folder_of(filename: str) -> str:
    return filename.rpartition("/")[0]


def _is_temporary(error: httpx.HTTPError) -> bool:
    if not isinstance(error, httpx.HTTPStatusError):
        return isinstance(error, httpx.TransportError)
    return error.response.is_server_error or error.response.status_code == httpx.codes.TOO_MANY_REQUESTS


def _is_intact(path: Path, entry: dict[str, Any]) -> bool:
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    return bool(path.stat().st_size == entry["Size"] and (entry["Sha256"] or digest).lower() == digest)
