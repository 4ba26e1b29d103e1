"""The output folder. A request is done once results.jsonl has its whole line, so that is written last."""

import contextlib
import fcntl
import hashlib
import json
import os
from array import array
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Self

from tutti.batch.rows import Row
from tutti.errors import SetupError, file_errors
from tutti.rest import Json

RESULTS = "results.jsonl"
# A field of the input that has one of these names is carried through as input_NAME.
_OWN_FIELDS = frozenset(
    {"row", "line", "text", "finish_reason", "reasoning", "tool_calls", "logprobs", "wav", "usage"}
    | {"warnings", "error", "response", "fingerprint"}
)


def fingerprint(request: Json, files: list[str]) -> str:
    """Tells whether a result from an earlier run answers this request: REQUEST, or REQUEST-FILES."""
    parts = (request, files) if files else (request,)
    return "-".join(hashlib.sha256(json.dumps(x, sort_keys=True).encode()).hexdigest()[:16] for x in parts)


class Results:
    """Keeps only a file offset in memory for each batch line."""

    def __init__(self, folder: Path, rows: int) -> None:
        self.path = folder / RESULTS
        self._folder = folder
        # Where each batch line's result starts in the file, or -1.
        self._offsets = array("q", [-1]) * rows

    def __enter__(self) -> Self:
        with self._writing():
            self._folder.mkdir(parents=True, exist_ok=True)
            self._lock = os.open(self._folder, os.O_RDONLY)
            try:
                fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                os.close(self._lock)
                raise SetupError(
                    f"Another run is writing to {self._folder}. Wait for it, or stop it."
                ) from None
            self._file = self.path.open("a+b")
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()
        os.close(self._lock)

    def resume(self, rows: Iterable[Row], fingerprint_of: Callable[[Row], str]) -> int:
        """Keeps earlier answers, unless they failed or their files changed. Returns how many are kept."""
        for offset, record in self._earlier():
            if record.get("error"):
                continue
            if record["row"] > len(self._offsets):
                raise self._other_run_error(f"it has a row {record['row']}")
            self._offsets[record["row"] - 1] = offset
        self._rewrite(self._kept((row for row in rows if self.has(row.number)), fingerprint_of))
        return sum(offset >= 0 for offset in self._offsets)

    def _kept(self, rows: Iterable[Row], fingerprint_of: Callable[[Row], str]) -> Iterator[tuple[int, bytes]]:
        """The user's own fields are read again from the input, since a label may have been corrected."""
        for row in rows:
            record = json.loads(self._line(row.number))
            request, _, files = str(record.get("fingerprint")).partition("-")
            request_now, _, files_now = fingerprint_of(row).partition("-")
            if request != request_now:
                raise self._other_run_error(f"row {row.number} was another request")
            # An answer stays valid if its files have been deleted.
            if files and files_now and files != files_now:
                self._offsets[row.number - 1] = -1
            else:
                result = {name: x for name, x in record.items() if name in _OWN_FIELDS}
                yield row.number, _line_of(row, result)

    def has(self, number: int) -> bool:
        return self._offsets[number - 1] >= 0

    def add(self, row: Row, fields: Json, wav: bytes | None = None) -> None:
        stem = f"{row.number:05}"
        with self._writing():
            if "text" in fields:
                _write(self._folder / f"{stem}.txt", fields["text"].encode())
            if wav is not None:
                _write(self._folder / f"{stem}.wav", wav)
                fields = fields | {"wav": f"{stem}.wav"}
            self._offsets[row.number - 1] = self._file.seek(0, os.SEEK_END)
            self._file.write(_line_of(row, fields))
            self._file.flush()

    def sort(self) -> None:
        """Rewrites the file in the order of the input, with one result for each batch line."""
        done = filter(self.has, range(1, len(self._offsets) + 1))
        self._rewrite((number, self._line(number)) for number in done)

    def _rewrite(self, lines: Iterable[tuple[int, bytes]]) -> None:
        temporary = self.path.with_suffix(".tmp")
        with self._writing(), contextlib.ExitStack() as stack:
            stack.callback(temporary.unlink, missing_ok=True)
            with temporary.open("wb") as file:
                for number, line in lines:
                    self._offsets[number - 1] = file.tell()
                    file.write(line)
                file.flush()
                os.fsync(file.fileno())
            self._file.close()
            self._file = temporary.replace(self.path).open("a+b")

    def _earlier(self) -> Iterator[tuple[int, Json]]:
        offset = self._file.seek(0)
        for number, line in enumerate(self._file, 1):
            # A last line without a newline was cut off by a kill.
            if line.endswith(b"\n") and line.strip():
                yield offset, self._record(line, number)
            offset += len(line)

    def _record(self, line: bytes, number: int) -> Json:
        with contextlib.suppress(ValueError, KeyError, TypeError):
            record: Json = json.loads(line)
            if isinstance(record["row"], int) and record["row"] > 0:
                return record
        raise self._other_run_error(f"its line {number} is not a result")

    def _line(self, number: int) -> bytes:
        self._file.seek(self._offsets[number - 1])
        return self._file.readline()

    def _other_run_error(self, reason: str) -> SetupError:
        return SetupError(
            f"{self.path} is from another input, model or set of options: {reason}. "
            "Choose another --output-dir, or delete that file."
        )

    def _writing(self) -> contextlib.AbstractContextManager[None]:
        return file_errors(f"Cannot write to {self._folder}", "Mend that and run the same command again.")


def _line_of(row: Row, fields: Json) -> bytes:
    position = {"row": row.number, "line": row.line}
    named = {"id": f"batch_req_{row.number}"} if row.is_openai else {}
    extras = {f"input_{name}" if name in _OWN_FIELDS else name: item for name, item in row.extras.items()}
    record = position | named | extras | {name: item for name, item in fields.items() if name not in position}
    # Half of a surrogate pair, which UTF-8 cannot encode, is written as a JSON escape.
    return json.dumps(record, ensure_ascii=False).encode(errors="backslashreplace") + b"\n"


def _write(path: Path, data: bytes) -> None:
    """Syncs to disk, or after a power cut a result could name an empty file."""
    with path.open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
