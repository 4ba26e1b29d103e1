"""A repository on Hugging Face's hub or a mirror of it, through huggingface_hub and in its cache."""

import contextlib
import logging
import time
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub import constants
from huggingface_hub.errors import HfHubHTTPError, HFValidationError, RemoteEntryNotFoundError
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

from tutti import downloads
from tutti.repositories.base import Repository, first_line, is_disk_error, start_of

logger = logging.getLogger(__name__)

_INDEXES = ("config.json", "model_index.json")
_CACHE_REMEDY = "Set HF_HOME to a folder that can be written and has room"
_PROBE_SECONDS, _LISTING_SECONDS = 5, 20
# How long the hub is taken to be as it was found, reachable or not.
_PROBE_VALID_SECONDS = 20
# A revision's files never change, but a mirror may be wrong about them.
_ABSENCE_VALID_SECONDS = 86400
# For each model: when the hub was last probed, and whether it answered.
_probes: dict[str, tuple[float, bool]] = {}


class HuggingFaceRepository(Repository):
    def cached(self, filename: str) -> Path | None:
        cached = hub.try_to_load_from_cache(self.name, filename)
        return Path(cached) if isinstance(cached, str) else None

    def fetch(self, filename: str, is_optional: bool) -> Path | None:
        try:
            return self._cached_or_downloaded(filename, is_optional)
        except RemoteEntryNotFoundError:
            self._note_absence(filename)
            return None
        except Exception as error:
            # Offline, a file that is not cached looks the same as one that the model does not have.
            # Some mirrors also give the same answer for a missing file and for a missing model.
            if (hub.is_offline_mode() or _status_of(error) == 404) and self._has_index():
                if _status_of(error) == 404:
                    self._note_absence(filename)
                return None
            raise

    def must_use_cache(self) -> bool:
        index = self._cached_index()
        # The index alone is fetched just to learn the model's family.
        if index is None or all(path == index for path in index.parent.iterdir()):
            return False
        probed_at, answers = _probes.get(self.name, (None, True))
        if probed_at is None or time.monotonic() - probed_at > _PROBE_VALID_SECONDS:
            answers = self._hub_answers(index)
            _probes[self.name] = time.monotonic(), answers
        return not answers

    def why_uncached(self) -> str:
        self._forget_absences()
        if hub.is_offline_mode():
            return "HF_HUB_OFFLINE is set"
        answers = _probes.pop(self.name, (0, True))[1]  # Forgotten, so that the next load asks again.
        return "" if answers else "the hub (HF_ENDPOINT) does not answer"

    def explain(self, error: Exception) -> tuple[str, str]:
        """huggingface_hub has already retried temporary failures."""
        words, status = first_line(error.__cause__ or error), _status_of(error)
        if isinstance(error, HFValidationError):
            return "that cannot be a name on the hub", "Check the name"
        if constants.HF_HUB_CACHE.startswith("~"):
            return "this user has no home folder for the cache", _CACHE_REMEDY
        if hub.is_offline_mode():
            return "HF_HUB_OFFLINE is set", "Unset it for one start"
        if status == 429:
            remedy = "Wait some minutes, set HF_TOKEN for a higher limit"
            return "the hub answered 429, too many requests", remedy
        if status and status < 500:
            return f"the hub answered {status}", "Check the name, set HF_TOKEN if the model is gated"
        if is_disk_error(error):
            return words, _CACHE_REMEDY
        return words, (
            "Check the network, set HF_ENDPOINT to a mirror or TUTTI_USE_MODELSCOPE=true, "
            "set HF_HUB_OFFLINE=1 to use the cache"
        )

    def _snapshot(self) -> Path | None:
        home = Path(constants.HF_HUB_CACHE, f"models--{self.name.replace('/', '--')}")
        main = home / "refs" / "main"
        return home / "snapshots" / main.read_text().strip() if main.is_file() else None

    def _notes_folder(self) -> Path:
        return Path(constants.HF_ASSETS_CACHE, "tutti", self.name.replace("/", "--"))

    def _download_listing(self) -> dict[str, int]:
        about = hub.model_info(
            self.name, revision=self._revision(), files_metadata=True, timeout=_LISTING_SECONDS
        )
        return {file.rfilename: file.size or 0 for file in about.siblings or ()}

    def _download_start(self, filename: str, count: int) -> bytes:
        url = hub.hf_hub_url(self.name, filename, revision=self._revision())
        headers = build_hf_headers() | {"Range": f"bytes=0-{count - 1}"}
        with hub.get_session().stream(
            "GET", url, headers=headers, follow_redirects=True, timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT
        ) as response:
            hf_raise_for_status(response)
            return start_of(response.iter_bytes(), count)

    def _cached_or_downloaded(self, filename: str, is_optional: bool = False) -> Path | None:
        cached = hub.try_to_load_from_cache(self.name, filename)
        if isinstance(cached, str):
            return Path(cached)
        # The cache also remembers some files that the hub does not have.
        if cached is not None or (is_optional and (self._was_absent(filename) or self.must_use_cache())):
            return None
        with downloads.counted() as bar:
            path = Path(hub.hf_hub_download(self.name, filename, revision=self._revision(), tqdm_class=bar))
        _probes[self.name] = time.monotonic(), True
        return path

    def _absence_note(self, filename: str) -> Path:
        """huggingface_hub remembers a missing file only if the answer names the revision. Mirrors may not."""
        return self._note(f"{constants.ENDPOINT}/{self._snapshot()}/{filename}").with_suffix(".absent")

    def _note_absence(self, filename: str) -> None:
        with contextlib.suppress(OSError):
            self._notes_folder().mkdir(parents=True, exist_ok=True)
            self._absence_note(filename).touch()

    def _forget_absences(self) -> None:
        """A load fails for a missing file. If a mirror was wrong about it, the next load must find out."""
        with contextlib.suppress(OSError):
            for note in self._notes_folder().glob("*.absent"):
                note.unlink(missing_ok=True)

    def _was_absent(self, filename: str) -> bool:
        with contextlib.suppress(OSError):
            return time.time() - self._absence_note(filename).stat().st_mtime < _ABSENCE_VALID_SECONDS
        return False

    def _revision(self) -> str | None:
        """A file fetched later must come from the same revision as those already here."""
        snapshot = self._snapshot()
        return snapshot.name if snapshot and (self._cached_index() or self._has_gguf()) else None

    def _has_gguf(self) -> bool:
        snapshot = self._snapshot()
        return snapshot is not None and any(snapshot.rglob("*.gguf"))

    def _has_index(self) -> bool:
        try:
            return bool(self._cached_index() or self._has_gguf() or self._cached_or_downloaded("config.json"))
        except Exception:
            return False

    def _cached_index(self) -> Path | None:
        """The file that says what the model is, in the cached revision's folder."""
        return next(filter(None, map(self.cached, _INDEXES)), None)

    def _hub_answers(self, index: Path) -> bool:
        """One short try. A download tries for half a minute, and for minutes if the hub is silent."""
        try:
            url = hub.hf_hub_url(self.name, index.name, revision=index.parent.name)
            hub.get_hf_file_metadata(url, timeout=_PROBE_SECONDS)
        except Exception as error:
            if not hub.is_offline_mode():
                message = "the hub does not serve %s (%s), so only its cached files are used"
                logger.warning(message, self.name, self.explain(error)[0])
            return False
        return True


def _status_of(error: BaseException | None) -> int | None:
    while error is not None and not isinstance(error, HfHubHTTPError):
        error = error.__cause__
    return None if error is None else error.response.status_code
