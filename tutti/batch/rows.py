"""Reads a batch file of prompts or JSON lines, one line at a time."""

import io
import itertools
import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tutti.errors import InvalidRequestError, SetupError, quoted
from tutti.files import is_binary, text_encoding
from tutti.rest import CHAT, Json
from tutti.v1.stage_pb2 import Sampling

# The fields of a batch line that go to the server. Any other field is copied to the result.
_REQUEST_FIELDS = frozenset(
    {field.name for field in Sampling.DESCRIPTOR.fields}
    | {"messages", "modalities", "audio", "voice", "speaker", "max_completion_tokens", "top_logprobs"}
    | {"sampling_params_list", "tools", "tool_choice", "parallel_tool_calls", "chat_template_kwargs"}
    | {"reasoning_effort", "response_format", "mm_processor_kwargs", "use_audio_in_video", "extra_body"}
)
MEDIA_KINDS = ("image", "video", "audio")
_LINES_TO_SNIFF = 20
_NOT_TEXT = "is not text. Save it as UTF-8, with one prompt or JSON object on each line."


@dataclass(frozen=True)
class Row:
    """One batch line: a request from the input file."""

    # Both count from 1. `number` skips blank lines.
    number: int
    line: int
    # A chat completion request whose media may still be paths.
    body: Json = field(default_factory=dict)
    extras: Json = field(default_factory=dict)
    # Whether it is a line of OpenAI's batch format, whose result has that format too.
    is_openai: bool = False
    # Why it cannot be sent.
    problem: str = ""


def read_rows(path: Path) -> Iterator[Row]:
    first = [text for _, text in itertools.islice(_lines(path), _LINES_TO_SNIFF)]
    _check_start(path, first)
    is_json = any(map(_looks_like_json, first))
    for number, (line, text) in enumerate(_lines(path), 1):
        try:
            text.encode()
            yield _parse_json_line(number, line, text) if is_json else Row(number, line, asking(text))
        except UnicodeEncodeError:
            yield Row(number, line, problem="This line is not UTF-8. Save the file as UTF-8.")
        except InvalidRequestError as error:
            yield Row(number, line, problem=error.message)


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    if not path.is_file():
        raise SetupError(f"{quoted(str(path), 200)} is not a file. Give a file of prompts, or of JSON lines.")
    try:
        with path.open("rb") as raw:
            # With this error handler, a bad byte fails only its own line.
            file = io.TextIOWrapper(raw, text_encoding(raw.peek(4)), "surrogateescape")
            # Concatenated files have a byte order mark at the start of each part.
            stripped = (text.lstrip("\ufeff").strip() for text in file)
            yield from ((line, text) for line, text in enumerate(stripped, 1) if text)
    except UnicodeError:
        raise SetupError(f"{quoted(str(path), 200)} {_NOT_TEXT}") from None
    except OSError as error:
        raise SetupError(f"Cannot read {quoted(str(path), 200)}: {error}.") from None


def _check_start(path: Path, first: list[str]) -> None:
    name = quoted(str(path), 200)
    if not first:
        raise SetupError(f"{name} is empty. Write one prompt, or one JSON object, on each line.")
    if is_binary("".join(first)):
        raise SetupError(f"{name} {_NOT_TEXT}")
    if first[0].replace(" ", "") in ("[", "{", "[{"):
        raise SetupError(
            f"{name} is JSON that is spread over lines. Write one row on each line, as `jq -c '.[]'` does."
        )


def _looks_like_json(text: str) -> bool:
    """Even broken JSON must not be sent as a prompt, but a prompt may begin with a bracket."""
    return text[:80].replace(" ", "").startswith(('{"', '[{"', "{'", "[{'"))


def _parse_json_line(number: int, line: int, text: str) -> Row:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        where = f"{error.msg} at column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
        raise InvalidRequestError(f"This line is not valid JSON: {where}. Write one object a line.") from None
    if isinstance(value, str):
        return Row(number, line, asking(value))
    if isinstance(value, list) and all(isinstance(turn, dict) and "role" in turn for turn in value):
        return Row(number, line, {"messages": value})
    if not isinstance(value, dict):
        raise InvalidRequestError("A row must be an object, or a list of messages. Write one row a line.")
    is_openai = "body" in value and ("custom_id" in value or "url" in value)
    taken = {"method", "url", "body"} if is_openai else _request_fields(value)
    extras = {name: item for name, item in value.items() if name not in taken}
    try:
        body = _openai_body(value) if is_openai else _plain_body(value, taken)
    except InvalidRequestError as error:
        return Row(number, line, {}, extras, is_openai, error.message)
    return Row(number, line, body, extras, is_openai)


def _request_fields(row: Json) -> set[str]:
    # `audio` is OpenAI's voice and format if it is an object. Otherwise it names an input file.
    return set(_REQUEST_FIELDS) - (set() if isinstance(row.get("audio"), dict) else {"audio"})


def _openai_body(row: Json) -> Json:
    if row.get("url", CHAT) != CHAT or not isinstance(row["body"], dict):
        raise InvalidRequestError(f"A batch line must have the url {CHAT}, and an object as its body.")
    return row["body"]


def _plain_body(row: Json, fields: set[str]) -> Json:
    body = {name: item for name, item in row.items() if name in fields}
    if body.get("messages") is not None:
        return body
    if not isinstance(row.get("prompt"), str):
        raise InvalidRequestError('This row has neither "messages" nor a "prompt" string. Add one.')
    files = [(kind, row.get(kind)) for kind in MEDIA_KINDS if kind not in fields]
    parts = [{"type": kind, kind: file} for kind, given in files for file in _listed(given)]
    return body | asking([*parts, {"type": "text", "text": row["prompt"]}])


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value] if value else []


def with_defaults(body: Json, defaults: Json) -> Json:
    """A server refuses a field that has two values, so a default is dropped if any alias of it is set."""
    given = _set_in(body.get("extra_body")) | _set_in(body)
    if isinstance(given.get("extra_body"), dict):
        del given["extra_body"]
    stages = given.get("sampling_params_list")
    thinker = stages[0] if isinstance(stages, list) and stages else None
    present = {*given, *_set_in(thinker), *_set_in(given.get("mm_processor_kwargs"))}
    if "max_completion_tokens" in present:
        present.add("max_tokens")
    return {name: value for name, value in defaults.items() if name not in present} | given


def _set_in(fields: Any) -> Json:
    return {name: x for name, x in fields.items() if x is not None} if isinstance(fields, dict) else {}


def asking(content: Any) -> Json:
    return {"messages": [{"role": "user", "content": content}]}
