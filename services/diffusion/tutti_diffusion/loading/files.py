"""Downloads and checks a pipeline's files. Remote code among them is refused, never run."""

import logging
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import diffusers
import transformers

from tutti.catalogue import PIPELINE_INDEX, Model
from tutti.errors import SetupError, quoted
from tutti.hub import ModelFiles, read_json, uses_modelscope
from tutti_runtime.checkpoints.reader import Checkpoint

_LIBRARIES = ("diffusers", "transformers")
_PIPELINES = Path(diffusers.__file__).parent / "pipelines"
# A repository often holds the same weights in several formats and precisions.
_ANY_WEIGHTS = re.compile(r"\.(safetensors|bin|ckpt|pth?|msgpack|h5|onnx|onnx_data|pb|gguf)\b")
_PLAIN_WEIGHTS = r"(diffusion_pytorch_|pytorch_)?model(-\d+-of-\d+)?\.{}(\.index\.json)?"
_SHARDS_AT_ONCE = 16
_BUILT_IN_KERNELS = (None, "eager", "sdpa", "grouped_mm", "batched_mm")


def pipeline_class(model: Model) -> Any:
    """The class in diffusers, after checking that every component is built into a library too."""
    kind = getattr(diffusers, model.model_type, None)
    if not (isinstance(kind, type) and issubclass(kind, diffusers.DiffusionPipeline)):
        raise _needs_code(model, model.model_type)
    for part, library in _components(model.files()).items():
        # diffusers imports any module named here, and prefers a file of that name in the part's folder.
        is_built_in = library in _LIBRARIES or (library.isidentifier() and (_PIPELINES / library).is_dir())
        if not is_built_in or (Path(model.checkpoint).expanduser() / part / f"{library}.py").exists():
            raise _needs_code(model, library)
    return kind


def fetch(model: Model) -> Path:
    """The model's folder. From the hub, only the components in its index are fetched, in one format."""
    for library in (diffusers, transformers):
        library.utils.logging.set_verbosity(logging.ERROR)
    folder = Path(model.checkpoint).expanduser()
    folder = folder if folder.is_dir() else _download(model)
    for config in folder.glob("*/*config.json"):
        if name := next(_code_named(read_json(config), is_processor="processor" in config.parent.name), None):
            raise _needs_code(model, name)
    return folder


def _download(model: Model) -> Path:
    kind, files = pipeline_class(model), model.files()
    if uses_modelscope():  # diffusers knows only Hugging Face's hub.
        with ThreadPoolExecutor(_SHARDS_AT_ONCE) as threads:
            list(threads.map(files.get, _needed_files(files)))
        return files.get(PIPELINE_INDEX).parent
    _download_weights(files)
    try:
        cache_only = files.must_use_cache()
        return Path(kind.download(model.checkpoint, trust_remote_code=False, local_files_only=cache_only))
    except Exception as error:  # The errors of httpx and hf_xet are not wrapped.
        raise SetupError(
            f"Could not download the model {model.checkpoint} ({quoted(str(error), 200)}). Check the "
            "network, set HF_ENDPOINT to a mirror, or give --image-model a folder that holds the model."
        ) from error


def _download_weights(files: ModelFiles) -> None:
    """diffusers would fetch these too, but reports no progress. All at once, so that the total is known."""

    def fetch_part(part: str, library: str) -> None:
        name = f"{part}/{'diffusion_pytorch_model' if library == 'diffusers' else 'model'}.safetensors"
        if not files.find(name):
            shards = set(files.read_json(f"{name}.index.json", optional=True).get("weight_map", {}).values())
            list(shard_threads.map(files.get, (f"{part}/{shard}" for shard in sorted(shards))))

    parts = _components(files)
    with ThreadPoolExecutor(_SHARDS_AT_ONCE) as shard_threads, ThreadPoolExecutor(len(parts) or 1) as threads:
        list(threads.map(fetch_part, parts, parts.values()))


def _needed_files(files: ModelFiles) -> Iterator[str]:
    listing = files.listing()
    for part in _components(files):
        own = [path for path in listing if path.startswith(f"{part}/")]
        # The oldest pipelines have no folders.
        names = {path: path.rpartition("/")[2] for path in own or listing if own or "/" not in path}
        forms = (
            [path for path, name in names.items() if re.fullmatch(_PLAIN_WEIGHTS.format(form), name)]
            for form in ("safetensors", "bin")
        )
        yield from next(filter(None, forms), ())
        yield from (path for path, name in names.items() if not _ANY_WEIGHTS.search(name))


def _components(files: ModelFiles) -> dict[str, str]:
    """Each component's folder, and the library or module that holds its class."""
    return {
        part: str(entry[0])
        for part, entry in files.read_json(PIPELINE_INDEX).items()
        if not part.startswith("_") and isinstance(entry, list) and entry and entry[0] is not None
    }


def part_weights(folder: Path) -> Checkpoint:
    """The weights of one of diffusers' models."""
    names = ("diffusion_pytorch_model.safetensors", "diffusion_pytorch_model.bin")
    return Checkpoint(ModelFiles(str(folder), "--image-model"), names)


def _code_named(config: dict[str, Any], is_processor: bool) -> Iterator[str]:
    """Kernels that transformers would fetch from the hub, and classes that a processor would offer to run."""
    for key, value in config.items():
        if key in ("attn_implementation", "experts_implementation"):
            names = value.values() if isinstance(value, dict) else [value]
            yield from (str(name) for name in names if name not in _BUILT_IN_KERNELS)
        elif key == "auto_map" and is_processor and value:
            yield str(value)
        elif isinstance(value, dict):
            yield from _code_named(value, is_processor)


def _needs_code(model: Model, name: str) -> SetupError:
    return SetupError(
        f"The model {model.checkpoint} needs {quoted(name)}, which is not part of diffusers "
        f"{diffusers.__version__}. Tutti runs no code from a checkpoint. Update diffusers, or choose another."
    )
