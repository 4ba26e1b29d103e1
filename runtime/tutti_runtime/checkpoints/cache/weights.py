"""Which weights are cached, under which key, and where they then lie in memory."""

import enum
import functools
import hashlib
import logging
import re
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

import tutti
from tutti.hub import cache_folder, expanded
from tutti.settings import ComputeSettings
from tutti_runtime.backends.base import Backend
from tutti_runtime.checkpoints.cache.entry import Products
from tutti_runtime.checkpoints.cache.folder import CacheFolder
from tutti_runtime.checkpoints.reader import Checkpoint

logger = logging.getLogger(__name__)

# A smaller model is packed in about a second.
_MIN_MODEL_BYTES = 512 << 20
# Most of a smaller entry would lie on small pages.
_MIN_MAPPED_BYTES = 4 << 20
_RUNTIME = Path(__file__).parents[2]
# The code that turns a file into packed weights. A version number alone would miss a `git pull`.
_CODE = (
    (_RUNTIME, "checkpoints/**/*.py"),
    (_RUNTIME, "backends/cpu/*.py"),
    (_RUNTIME, "layers/linear.py"),
    (Path(tutti.__file__).parent, "gguf/*.py"),
    (Path(tutti.__file__).parent, "quantization.py"),
)


class Use(enum.Enum):
    """How often weights are read, which decides where they lie."""

    # A decoder's layers: on huge pages, even if that takes a copy. Small pages would slow each token.
    EVERY_STEP = enum.auto()
    # Experts: mapped.
    ROUTED = enum.auto()
    # Embeddings and encoders: mapped, and in memory only once a request has read them.
    ON_DEMAND = enum.auto()


def cached(
    checkpoint: Checkpoint,
    backend: Backend,
    layers: Sequence[str],
    recipe: object,
    use: Use,
    pack: Callable[[], Products],
) -> Products | None:
    """What `pack` makes of `layers`, from the cache if it is there. None if these layers are not cached.

    The `repr` of `recipe` must name all that `pack` depends on, besides the files and the back end.
    """
    settings = backend.settings
    if backend.packing is None or not all(f"{layer}.weight" in checkpoint for layer in layers):
        return None
    paths = {path for layer in layers for path in checkpoint.sources(layer)}
    # A file that is open would still give its old weights, which would be stored under its new identity.
    if any(map(checkpoint.has_changed, paths)) or not (folder := _folder_for(checkpoint, paths, settings)):
        return None
    made_by = _code_digest(), torch.__version__, backend.packing, settings.quantization
    key = hashlib.sha256(repr((made_by, sorted(map(_identity, paths)), recipe)).encode()).hexdigest()[:32]
    taken = checkpoint.bytes_taken
    if entry := folder.get(key):
        for layer in layers:
            checkpoint.skip_weight(layer)
    elif not (entry := folder.put(key, products := pack())):
        return _copied(products, backend)
    checkpoint.bytes_taken = taken + entry.size  # It sizes the KV cache, which every start should do alike.
    if use is Use.EVERY_STEP and (entry.size < _MIN_MAPPED_BYTES or _maps_small_pages()):
        return _copied(entry.products, backend)
    if use is Use.ON_DEMAND:
        entry.release()
    return entry.products


def _folder_for(checkpoint: Checkpoint, paths: set[Path], settings: ComputeSettings) -> CacheFolder | None:
    named = settings.weight_cache_dir
    is_small = checkpoint.shard_count * max(path.stat().st_size for path in paths) < _MIN_MODEL_BYTES
    is_off = named.lower() == "none" if named else is_small
    return None if is_off else _folder(named, settings.weight_cache_bytes)


@functools.cache
def _folder(named: str | None, max_bytes: int) -> CacheFolder | None:
    try:
        return CacheFolder(expanded(named) if named else cache_folder() / "weights", max_bytes)
    except OSError as error:
        logger.warning("weights are not cached (%s). Name a folder with --weight-cache-dir", error)
        return None


def _identity(path: Path) -> tuple[str, int, int, int]:
    """A copy can keep a file's size and its time of modification, but not its `ctime`."""
    status = path.stat()
    return str(path.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns


@functools.cache
def _code_digest() -> str:
    code = b"".join(path.read_bytes() for root, pattern in _CODE for path in sorted(root.glob(pattern)))
    return hashlib.sha256(tutti.__version__.encode() + code).hexdigest()


@functools.cache
def _maps_small_pages() -> bool:
    """Asked once a large entry has been read. It depends on the file system, and on Linux's version."""
    summary = Path("/proc/self/smaps_rollup")
    return summary.exists() and not re.search(r"FilePmdMapped: +[1-9]", summary.read_text())


def _copied(products: Products, backend: Backend) -> Products:
    return [[backend.resident(weight) for weight in weights] for weights in products]
