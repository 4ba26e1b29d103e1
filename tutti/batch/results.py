"""The output folder. A request is done once results.jsonl has its whole line, so that is written last."""

import contextlib
import dataclasses
import fcntl
import hashlib
import json
import os
from array import array
from collections.abc import Callable, Iterable, Iterator, Set
from pathlib import Path
from typing import Self

from tutti.batch.fields import LATER_FIELDS, is_empty, plain_name
from tutti.batch.rows import Row
from tutti.errors import SetupError, file_errors
from tutti.rest import Json

RESULTS = "results.jsonl"
# A field of the input that has one of these names is carried through as input_NAME.
_OWN_FIELDS = frozenset(
    {"row", "line", "text", "finish_reason", "reasoning", "tool_calls", "logprobs", "wav", "usage"}
    | {"warnings", "error", "response", "fingerprint", "other_choices"}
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
        # On a full disk, closing tries again to write a line whose failure has been reported.
        with contextlib.suppress(OSError):
            self._file.close()
        os.close(self._lock)

    def resume(self, rows: Iterable[Row], fingerprint_of: Callable[[Row], str]) -> int:
        """Keeps the earlier answers that are whole and up to date. Returns how many are kept."""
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
            copied = _copied_not_sent(row, record)
            as_sent = _without(row, set(map(plain_name, copied)))
            is_current = self._is_current(as_sent, str(record.get("fingerprint")), fingerprint_of)
            if is_current and ("wav" not in record or _is_whole_wav(self._reply_file(row, "wav"))):
                _restore(self._reply_file(row, "txt"), record.get("text", "").encode())
                result = {name: x for name, x in record.items() if name in _OWN_FIELDS}
                yield row.number, _line_of(row, copied | _with_warnings(result, copied))
            else:
                self._offsets[row.number - 1] = -1

    def _is_current(self, row: Row, recorded: str, fingerprint_of: Callable[[Row], str]) -> bool:
        request, _, files = recorded.partition("-")
        request_now, _, files_now = fingerprint_of(row).partition("-")
        if request == request_now:
            # An answer stays valid if its files have been deleted.
            return not files or not files_now or files == files_now
        if fingerprint_of(dataclasses.replace(row, body=row.released_body)).partition("-")[0] == request:
            return False
        raise self._other_run_error(f"row {row.number} was another request")

    def _reply_file(self, row: Row, extension: str) -> Path:
        return self._folder / f"{row.number:05}.{extension}"

    def has(self, number: int) -> bool:
        return self._offsets[number - 1] >= 0

    def add(self, row: Row, fields: Json, wav: bytes | None = None) -> None:
        with self._writing():
            _write(self._reply_file(row, "txt"), fields["text"].encode() if "text" in fields else None)
            _write(self._reply_file(row, "wav"), wav)
            if wav is not None:
                fields = fields | {"wav": self._reply_file(row, "wav").name}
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


def _copied_not_sent(row: Row, record: Json) -> Json:
    """The request fields that an earlier release copied to this result as the user's own."""
    later = LATER_FIELDS & row.body.keys()
    return {name: x for name, x in record.items() if plain_name(name) in later and name not in row.extras}


def _without(row: Row, names: Set[str]) -> Row:
    return dataclasses.replace(row, body={name: x for name, x in row.body.items() if name not in names})


def _with_warnings(result: Json, copied: Json) -> Json:
    if not (names := [name for name, x in copied.items() if not is_empty(x)]):
        return result
    message = f"An earlier release gave this answer without {', '.join(names)}. Delete this line to redo it."
    warning, earlier = {"code": "not_sent", "message": message}, result.get("warnings", [])
    return result if warning in earlier else result | {"warnings": [*earlier, warning]}


def _line_of(row: Row, fields: Json) -> bytes:
    position = {"row": row.number, "line": row.line}
    named = {"id": f"batch_req_{row.number}"} if row.is_openai else {}
    extras = {f"input_{name}" if name in _OWN_FIELDS else name: item for name, item in row.extras.items()}
    record = position | named | extras | {name: item for name, item in fields.items() if name not in position}
    # Half of a surrogate pair, which UTF-8 cannot encode, is written as a JSON escape.
    return json.dumps(record, ensure_ascii=False).encode(errors="backslashreplace") + b"\n"


def _write(path: Path, data: bytes | None) -> None:
    """Without data, it removes an earlier run's file."""
    if data is None:
        path.unlink(missing_ok=True)
        return
    try:
        with path.open("wb") as file:
            file.write(data)
            file.flush()
            # Otherwise, after a power cut, a result could name an empty file.
            os.fsync(file.fileno())
    except OSError:
        path.unlink(missing_ok=True)
        raise


def _restore(path: Path, text: bytes) -> None:
    """Writes a .txt file again if it is missing or cut short. One that the user has edited stays."""
    if not path.exists() or ((found := path.read_bytes()) != text and text.startswith(found)):
        _write(path, text)


def _is_whole_wav(path: Path) -> bool:
    """Whether it has as many bytes as its header states."""
    with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
        header = file.read(8)
        return header[:4] == b"RIFF" and int.from_bytes(header[4:], "little") + 8 <= path.stat().st_size
    return False
