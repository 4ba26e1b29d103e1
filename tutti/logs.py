"""Log lines, as text or as JSON. They never contain a prompt or a reply."""

import json
import logging
import re
import traceback
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime
from typing import Any

from tutti.errors import TuttiError, cause_of, explained, outcome_of
from tutti.v1.stage_pb2 import StageDone

logger = logging.getLogger(__name__)
_requests = logging.getLogger("tutti.requests")

Fields = dict[str, Any]

_BARE_VALUE = re.compile(r"[\w.:/+\[\]-]+", re.ASCII)


def start(process: str, log_format: str = "text", log_requests: bool = True) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Json(process) if log_format == "json" else _Text(process))
    logging.basicConfig(handlers=[handler], force=True)
    logging.captureWarnings(log_format == "json")
    for package in ("tutti", "tutti_runtime", "tutti_gateway", f"tutti_{process}"):
        logging.getLogger(package).setLevel(logging.INFO)
    _requests.setLevel(logging.INFO if log_requests else logging.WARNING)


def request(request_id: str, error: BaseException | None, fields: Fields) -> None:
    """Logs one line for a request."""
    level = logging.WARNING if outcome_of(error) == "error" else logging.INFO
    _requests.log(level, "request", extra={"fields": request_fields(request_id, error, fields)})


def request_fields(request_id: str, error: BaseException | None, fields: Fields) -> Fields:
    """They leave out the error's message and parameter, which may quote the user."""
    head = {"id": request_id, "outcome": outcome_of(error), "cause": cause_of(error)}
    if isinstance(error, TuttiError):
        head |= {"code": error.code, "failed_stage": error.stage}
    return _compact(head | fields)


def flattened(fields: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in fields.items():
        if isinstance(value, dict):
            yield from flattened(value, f"{name}.")
        else:
            yield prefix + name, value


def timings(done: StageDone) -> Fields:
    return {field.name: value for field, value in done.ListFields() if field.name != "finish_reason"}


def bug(request_id: str, error: BaseException) -> None:
    """Logs an unexpected error's traceback. Its message is left out, since it may quote the user's input."""
    trace = "".join(traceback.format_tb(error.__traceback__)).rstrip()
    fields = {"id": request_id or None, "error": type(error).__name__}
    logger.error("internal error\n%s", trace, extra={"fields": _compact(fields)})


def for_caller(request_id: str, error: Exception) -> TuttiError:
    """The error that the caller sees. An unexpected one is logged first."""
    if not isinstance(error, TuttiError):
        bug(request_id, error)
    return explained(error)


def _compact(fields: Fields) -> Fields:
    def rounded(value: Any) -> Any:
        if isinstance(value, dict):
            return _compact(value)
        return round(value, 4) if isinstance(value, float) else value

    return {name: rounded(value) for name, value in fields.items() if value not in (None, {})}


class _Json(logging.Formatter):
    def __init__(self, process: str) -> None:
        super().__init__()
        self._process = process

    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "process": self._process,
            "message": super().format(record),
        }
        return json.dumps(line | getattr(record, "fields", {}))


class _Text(logging.Formatter):
    def __init__(self, process: str) -> None:
        super().__init__(f"%(asctime)s {process:<8} %(message)s", "%H:%M:%S")

    def format(self, record: logging.LogRecord) -> str:
        first, *rest = super().format(record).split("\n")
        return "\n".join([" ".join([first, *_pairs(getattr(record, "fields", {}))]), *rest])


def _pairs(fields: Mapping[str, Any]) -> Iterator[str]:
    for name, value in flattened(fields):
        yield f"{name}={value if _BARE_VALUE.fullmatch(str(value)) else json.dumps(value)}"
