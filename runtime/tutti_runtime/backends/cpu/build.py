"""Compiles kernels.c for this CPU, caches the library, and loads it."""

import contextlib
import ctypes
import functools
import hashlib
import logging
import os
import platform
import shlex
import subprocess
import tempfile
from pathlib import Path

logger = logging.getLogger(__name__)

_SOURCES = [Path(__file__).with_name("kernels.c"), *sorted(Path(__file__).parent.glob("*.h"))]
_NATIVE = "-march=native" if platform.machine().lower() in ("x86_64", "amd64") else "-mcpu=native"
_FLAGS = (_NATIVE, "-O3", "-ffp-contract=fast", "-fno-math-errno", "-shared", "-fPIC", "-pthread")

# Each function's arguments: p is a pointer, n an integer, and d a double.
_SIGNATURES = {
    "use_threads": "n",
    "multiply": "pppnnpn",
    "multiply_groups": "ppppn",
    "write_kv": "ppnpnpnnnn",
    "attend": "ppnppnpnnnnnn",
    "attend_on_tiles": "pnpnpnpnnnnn",
    "layer_norm": "ppppnnd",
    "rms_norm": "pppppnnd",
    "swiglu": "ppnn",
    "elu": "ppn",
    "rotate": "pnppnnn",
    "run_blocks": "ppnpppppppnpnn",
}
# These return 0, or 1 if they could not allocate their working memory.
_MAY_FAIL = ("multiply", "multiply_groups", "attend", "attend_on_tiles", "run_blocks")
_TYPES = {"p": ctypes.c_void_p, "n": ctypes.c_long, "d": ctypes.c_double}


@functools.cache
def load_kernels(*extra_flags: str) -> ctypes.CDLL | None:
    """The library, or None where it cannot be built."""
    command = [*shlex.split(os.environ.get("CC") or "cc"), *_FLAGS, *extra_flags]
    try:
        library = _load(command)
    except (OSError, subprocess.CalledProcessError) as error:
        logger.warning("the CPU kernels were not built (%s). A C compiler makes Tutti much faster", error)
        return None
    for name, signature in _SIGNATURES.items():
        function = getattr(library, name)
        function.argtypes = [_TYPES[letter] for letter in signature]
        function.restype = _check if name in _MAY_FAIL else None
    return library


def _check(failed: int) -> None:
    if failed:
        raise MemoryError("The CPU kernels ran out of memory.")


def _load(command: list[str]) -> ctypes.CDLL:
    # The compiler's macros name its version and this CPU's features, so a shared home folder is safe.
    macros = _run([*command, "-dM", "-E", "-x", "c", os.devnull])
    key = hashlib.sha256(b"".join([macros, *map(str.encode, command), *map(Path.read_bytes, _SOURCES)]))
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tutti"
    cached = folder / f"kernels-{key.hexdigest()[:16]}.so"
    if cached.exists():
        return ctypes.CDLL(str(cached))
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    can_keep = os.access(folder, os.W_OK)
    # Stages start together, so each builds in a folder of its own and moves the result into place.
    with tempfile.TemporaryDirectory(dir=folder if can_keep else None) as scratch:
        built = Path(scratch) / cached.name
        _run([*command, str(_SOURCES[0]), "-o", str(built), "-lm"])
        return ctypes.CDLL(str(built.replace(cached) if can_keep else built))


def _run(command: list[str]) -> bytes:
    return subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=True).stdout
