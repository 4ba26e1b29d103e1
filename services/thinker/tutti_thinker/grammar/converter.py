"""The stage's side of the worker processes, with a cache of what they have converted."""

import asyncio
import contextlib
import json
import subprocess
import sys
import threading
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from weakref import WeakValueDictionary

from tutti_thinker.grammar import worker
from tutti_thinker.grammar.json_schema import Json

MAX_CHARACTERS = 250_000
TOO_COMPLEX = f"it needs more than {worker.MAX_SECONDS} s or {worker.MAX_MEMORY_BYTES >> 20} MiB. Simplify it"
# A usual schema takes a few milliseconds.
_QUICK_SECONDS = 0.1
_WORKERS_PER_POOL = 2
_CACHE_ENTRIES = 256


@dataclass(frozen=True)
class Converted:
    """Either `grammar` or `error` is set."""

    grammar: Json = field(default_factory=dict)
    error: str = ""
    # The keywords that are not enforced.
    skipped: list[str] = field(default_factory=list)
    # The CPU time that compiling takes.
    seconds: float = 0.0


class Converter:
    """A text that the quick workers cannot finish goes to others, so that no usual one waits behind it."""

    def __init__(self) -> None:
        self._quick, self._slow = _Pool(_QUICK_SECONDS), _Pool(worker.MAX_SECONDS)
        self._cache: OrderedDict[tuple[str, str], Converted] = OrderedDict()
        # Requests that bring the same text at once wait for one result.
        self._locks: WeakValueDictionary[tuple[str, str], asyncio.Lock] = WeakValueDictionary()

    async def convert(self, kind: str, text: str) -> Converted:
        if len(text) > MAX_CHARACTERS:
            return Converted(
                error=f"it has {len(text)} characters, and may have {MAX_CHARACTERS}. Shorten it"
            )
        async with self._locks.setdefault((kind, text), asyncio.Lock()):
            found = self._cache[kind, text] = (
                self._cache.get((kind, text))
                or await self._quick.convert(kind, text)
                or await self._slow.convert(kind, text)
                or Converted(error=TOO_COMPLEX, seconds=worker.MAX_SECONDS)
            )
        self._cache.move_to_end((kind, text))
        if len(self._cache) > _CACHE_ENTRIES:
            self._cache.popitem(last=False)
        return found


class _Pool:
    """Each of its threads starts a worker when it needs one. A worker ends when the stage does."""

    def __init__(self, seconds: float) -> None:
        self._command = [sys.executable, "-P", "-m", worker.__name__, str(seconds)]
        self._threads = ThreadPoolExecutor(_WORKERS_PER_POOL, "grammar")
        self._own = threading.local()

    async def convert(self, kind: str, text: str) -> Converted | None:
        """None if a signal ended the worker, as each of its limits does."""
        return await asyncio.wrap_future(self._threads.submit(self._ask, kind, text))

    def _ask(self, kind: str, text: str) -> Converted | None:
        process: subprocess.Popen[bytes] | None = getattr(self._own, "process", None)
        if process is None or process.poll() is not None:
            pipe = subprocess.PIPE
            process = self._own.process = subprocess.Popen(self._command, stdin=pipe, stdout=pipe)
        assert process.stdin and process.stdout
        with contextlib.suppress(BrokenPipeError):
            process.stdin.write(json.dumps([kind, text]).encode() + b"\n")
            process.stdin.flush()
        if (line := process.stdout.readline()).endswith(b"\n"):
            return Converted(**json.loads(line))
        process.stdout.close()
        with contextlib.suppress(BrokenPipeError):
            process.stdin.close()
        if process.wait() >= 0:
            raise RuntimeError("The grammar worker failed. Its traceback is above.")
        return None
