"""The stage's side of the worker processes, with a cache of what they have converted."""

import asyncio
import json
import subprocess
import sys
import threading
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from tutti_thinker.grammar import worker
from tutti_thinker.grammar.json_schema import Json

MAX_CHARACTERS = 250_000
TOO_COMPLEX = f"it needs more than {worker.MAX_SECONDS} s or {worker.MAX_MEMORY_BYTES >> 20} MiB. Simplify it"
_WORKERS = 4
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
    """Each of its threads starts a worker when it first needs one. A worker ends when the stage does."""

    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(_WORKERS, "grammar")
        self._own = threading.local()
        self._cache: OrderedDict[tuple[str, str], Converted] = OrderedDict()

    async def convert(self, kind: str, text: str) -> Converted:
        if len(text) > MAX_CHARACTERS:
            return Converted(
                error=f"it has {len(text)} characters, and may have {MAX_CHARACTERS}. Shorten it"
            )
        if (kind, text) in self._cache:
            found = self._cache.pop((kind, text))
        else:
            found = await asyncio.wrap_future(self._threads.submit(self._ask, kind, text))
        self._cache[kind, text] = found
        if len(self._cache) > _CACHE_ENTRIES:
            self._cache.popitem(last=False)
        return found

    def _ask(self, kind: str, text: str) -> Converted:
        process: subprocess.Popen[bytes] | None = getattr(self._own, "process", None)
        if process is None or process.poll() is not None:
            command, pipe = [sys.executable, "-P", "-m", worker.__name__], subprocess.PIPE
            process = self._own.process = subprocess.Popen(command, stdin=pipe, stdout=pipe)
        assert process.stdin and process.stdout
        process.stdin.write(json.dumps([kind, text]).encode() + b"\n")
        process.stdin.flush()
        if (line := process.stdout.readline()).endswith(b"\n"):
            return Converted(**json.loads(line))
        process.communicate()
        if process.returncode >= 0:  # A limit would have ended it with a signal.
            raise RuntimeError("The grammar worker failed. Its traceback is above.")
        return Converted(error=TOO_COMPLEX, seconds=worker.MAX_SECONDS)
