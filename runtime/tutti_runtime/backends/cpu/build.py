"""Compiles kernels.c for this CPU, caches the library, and loads it."""

import contextlib
import ctypes
import functools
import hashlib
import logging
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

from tutti.hub import cache_folder

logger = logging.getLogger(__name__)

_FOLDER = Path(__file__).with_name("kernels")
_SOURCES = [_FOLDER / "kernels.c", *sorted(_FOLDER.glob("*.h"))]
_NATIVE = "-march=native" if platform.machine().lower() in ("x86_64", "amd64") else "-mcpu=native"
_FLAGS = (_NATIVE, "-O3", "-ffp-contract=fast", "-fno-math-errno", "-shared", "-fPIC", "-pthread")

# Each function's arguments: p is a pointer, n an integer, and d a double.
_SIGNATURES = {
    "use_threads": "n",
    "weight_bytes": "p",
    "pack_quantized": "pp",
    "fp8_to_int8": "ppp",
    "look_up": "ppnp",
    "multiply": "pppnnpn",
    "convolve_int16": "pppnnpn",
    "multiply_groups": "ppppn",
    "mix_experts": "ppppn",
    "write_kv": "ppnpnpnnnn",
    "attend": "ppnppnpnnnnn",
    "attend_on_tiles": "pnpnpnpnnnnn",
    "packed_head_words": "p",
    "pack_keys": "ppnpn",
    "attend_packed": "ppnpn",
    "run_cross_blocks": "pnpnpnnd",
    "layer_norm": "ppppnnd",
    "rms_norm": "pppppnnd",
    "swiglu": "ppnn",
    "elu": "ppn",
    "snake": "ppppnn",
    "rotate": "pnppnnn",
    "predict_codes": "ppppppppnn",
    "run_text_step": "pppn",
    "sample_id": "pndndpn",
    "run_blocks": "ppnpppppppnpnn",
}
# These return 0, or 1 if they could not allocate their working memory.
_MAY_FAIL = (
    "multiply",
    "convolve_int16",
    "multiply_groups",
    "mix_experts",
    "attend",
    "attend_on_tiles",
    "attend_packed",
    "run_cross_blocks",
    "run_blocks",
    "predict_codes",
    "run_text_step",
)
_GIVE_NUMBERS = ("weight_bytes", "packed_head_words", "look_up", "sample_id")
_TYPES = {"p": ctypes.c_void_p, "n": ctypes.c_long, "d": ctypes.c_double}


@functools.cache
def load_kernels(*extra_flags: str) -> ctypes.CDLL | None:
    """The library, or None where it cannot be built."""
    command = [*shlex.split(os.environ.get("CC") or "cc"), *_FLAGS, *extra_flags]
    try:
        library = _load(command)
    except (OSError, subprocess.CalledProcessError) as error:
        logger.warning("the CPU kernels were not built. %s", _advice(command, error))
        return None
    for name, signature in _SIGNATURES.items():
        function = getattr(library, name)
        function.argtypes = [_TYPES[letter] for letter in signature]
        function.restype = _check if name in _MAY_FAIL else ctypes.c_long if name in _GIVE_NUMBERS else None
    return library


def digest_of(kernels: ctypes.CDLL) -> str:
    """It names the sources, the compiler and the CPU's features."""
    return Path(kernels._name).name.split("-")[1]


def _check(failed: int) -> None:
    if failed:
        raise MemoryError("The CPU kernels ran out of memory.")


def _load(command: list[str]) -> ctypes.CDLL:
    # The compiler's macros name its version and this CPU's features, so a shared home folder is safe.
    macros = _run([*command, "-dM", "-E", "-x", "c", os.devnull])
    key = hashlib.sha256(b"".join([macros, *map(str.encode, command), *map(Path.read_bytes, _SOURCES)]))
    prefix = f"kernels-{key.hexdigest()[:16]}"
    # The cache may be absent, read-only, full, or on a disk that runs no code.
    with contextlib.suppress(OSError, subprocess.CalledProcessError):
        folder = cache_folder()
        return ctypes.CDLL(str(_intact(folder, prefix) or _build(command, folder, prefix)))
    with tempfile.TemporaryDirectory() as scratch:
        return ctypes.CDLL(str(_build(command, Path(scratch), prefix)))


def _name(prefix: str, library: Path) -> str:
    """It holds a checksum, because loading a file that was cut short ends the process with SIGBUS."""
    return f"{prefix}-{hashlib.sha256(library.read_bytes()).hexdigest()[:16]}.so"


def _intact(folder: Path, prefix: str) -> Path | None:
    for path in folder.glob(f"{prefix}-*.so"):
        if path.name == _name(prefix, path):
            return path
        logger.warning("%s is damaged, so the CPU kernels are built again", path)
        path.unlink(missing_ok=True)
    return None


def _build(command: list[str], folder: Path, prefix: str) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    # Stages start together, so each builds in a folder of its own and moves the result into place.
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        built = Path(scratch) / f"{prefix}.so"
        _run([*command, str(_SOURCES[0]), "-o", str(built), "-lm"])
        return built.replace(folder / _name(prefix, built))


def _advice(command: list[str], error: Exception) -> str:
    if not shutil.which(command[0]):
        return f"A C compiler makes Tutti much faster: install one, or name it in CC ({command[0]} is absent)"
    if isinstance(error, subprocess.CalledProcessError):
        said = error.stderr.decode(errors="replace").strip()[:300]
        return f"Tutti is much slower without them. Name another compiler in CC, since this one said: {said}"
    return f"Set XDG_CACHE_HOME to a folder that can be written, and that may hold programs: {error}"


def _run(command: list[str]) -> bytes:
    return subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=True).stdout
