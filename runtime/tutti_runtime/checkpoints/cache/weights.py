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
from tutti_runtime.checkpoints.source_file import SourceFile

logger = logging.getLogger(__name__)

# A smaller model is packed in a fraction of a second.
_MIN_MODEL_BYTES = 64 << 20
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
    # Encoders: mapped, and in memory only once a request has read them.
    ON_DEMAND = enum.auto()
    # Embeddings: likewise, but on small pages, so that a row brings few others with it.
    BY_ROW = enum.auto()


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
    if backend.packing is None or not _is_read_as_stored(checkpoint, layers):
        return None
    sources = {source for layer in layers for source in checkpoint.sources(layer)}
    shard_bytes = max(source.size for source in sources)
    folder = _folder_for(backend.settings, len(checkpoint.shards) * shard_bytes)
    if not folder or not (key := _key(checkpoint, backend, sources, recipe)):
        return None
    taken, huge_pages = checkpoint.bytes_taken, use is not Use.BY_ROW
    if entry := folder.get(key, huge_pages):
        for layer in layers:
            checkpoint.skip_weight(layer)
    else:
        products = pack()
        # Shards are downloaded as the load reaches them, so the cache must not take their room.
        spared = checkpoint.shards_to_download() * shard_bytes
        if any(source.has_changed() for source in sources) or not (
            entry := folder.put(key, products, spared, huge_pages)
        ):
            return _copied(products, backend)
    checkpoint.bytes_taken = taken + entry.size  # It sizes the KV cache, which every start should do alike.
    if use is Use.EVERY_STEP and (entry.size < _MIN_MAPPED_BYTES or _maps_small_pages()):
        return _copied(entry.products, backend)
    if use in (Use.ON_DEMAND, Use.BY_ROW):
        entry.release()
    return entry.products


def _is_read_as_stored(checkpoint: Checkpoint, layers: Sequence[str]) -> bool:
    """A subclass may rename or change weights in ways that no key names."""
    kind = type(checkpoint)
    is_plain = kind.take is Checkpoint.take and kind.take_weight is Checkpoint.take_weight
    return is_plain and all(f"{layer}.weight" in checkpoint for layer in layers)


def _key(checkpoint: Checkpoint, backend: Backend, sources: set[SourceFile], recipe: object) -> str | None:
    """None if a file was replaced or deleted during the load."""
    if any(source.has_changed() for source in sources):
        return None
    stored = sorted(source.identity for source in sources), checkpoint.quantization
    made_by = _code_digest(), torch.__version__, backend.packing, backend.settings.quantization
    return hashlib.sha256(repr((stored, made_by, recipe)).encode()).hexdigest()[:32]


def _folder_for(settings: ComputeSettings, model_bytes: int) -> CacheFolder | None:
    named = settings.weight_cache_dir
    is_off = named.lower() == "none" if named else model_bytes < _MIN_MODEL_BYTES
    return None if is_off else _folder(named, settings.weight_cache_bytes)


@functools.cache
def _folder(named: str | None, max_bytes: int) -> CacheFolder | None:
    try:
        return CacheFolder(expanded(named) if named else cache_folder() / "weights", max_bytes)
    except OSError as error:
        logger.warning("weights are not cached (%s). Name a folder with --weight-cache-dir", error)
        return None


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
