"""Turns each record of a batch file into a chat request, and the user's own fields."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tutti.batch.conversation import read_turns, without_reply
from tutti.batch.fields import (
    CONVERSATION_FIELDS,
    LATER_FIELDS,
    PROMPT_FIELDS,
    REQUEST_FIELDS,
    find,
    is_empty,
    is_nan,
    unpacked,
)
from tutti.batch.media import MEDIA_KINDS as MEDIA_KINDS
from tutti.batch.media import is_speech_options, media_parts, unsent_media, with_media
from tutti.batch.records import is_conversation, read_records
from tutti.errors import InvalidRequestError
from tutti.rest import CHAT, Json

# The result's field for the assistant's message that ended the row.
REFERENCE = "reference_reply"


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
    # The names of the extras that have no part in the request.
    unsent: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    # The request that the first release made of this row. If it differs, it left out a part of the row.
    released_body: Json = field(default_factory=dict)
    # Request fields that are left out of the fingerprint, so that an earlier answer without them is kept.
    unhashed: Json = field(default_factory=dict)


def place_of(number: int, line: int) -> str:
    """Where a row is, for a message. A JSON array may have all its rows on one line."""
    return f"line {line}, row {number}" if number > line else f"line {line}"


def read_rows(path: Path) -> Iterator[Row]:
    return (row_of(number, line, value) for number, (line, value) in enumerate(read_records(path), 1))


def row_of(number: int, line: int, value: Any) -> Row:
    if isinstance(value, InvalidRequestError):
        return Row(number, line, problem=value.message)
    if isinstance(value, str):
        return Row(number, line, asking(value))
    fields = {"messages": value} if is_conversation(value) else value
    if not isinstance(fields, dict):
        return Row(
            number, line, problem="A row must be an object, or a list of messages. Write one row a line."
        )
    is_openai = "body" in fields and ("custom_id" in fields or "url" in fields)
    taken = {"method", "url", "body"} if is_openai else _request_fields(fields)
    extras = {name: item for name, item in fields.items() if name not in taken}
    released = fields["body"] if is_openai else _released_body(fields)
    row = Row(
        number, line, {}, extras, is_openai, released_body=released if isinstance(released, dict) else {}
    )
    try:
        return _openai_row(row, fields) if is_openai else _plain_row(row, fields)
    except InvalidRequestError as error:
        return dataclasses.replace(row, problem=error.message)
    except RecursionError:
        return Row(number, line, problem="This row is nested too deeply. Flatten it.")


def _request_fields(fields: Json) -> frozenset[str]:
    return REQUEST_FIELDS if is_speech_options(fields.get("audio")) else REQUEST_FIELDS - {"audio"}


def _openai_row(row: Row, fields: Json) -> Row:
    if fields.get("url", CHAT) != CHAT or not isinstance(body := fields["body"], dict):
        raise InvalidRequestError(f"A batch line must have the url {CHAT}, and an object as its body.")
    if not isinstance(turns := body.get("messages"), list):
        return dataclasses.replace(row, body=body)
    turns, with_files = with_media(turns, {x: y for x, y in body.items() if x not in _request_fields(body)})
    return _completed(row, {x: y for x, y in body.items() if x not in with_files}, turns, {"custom_id"})


def _plain_row(row: Row, fields: Json) -> Row:
    body = {name: x for name, x in fields.items() if name not in row.extras and not is_nan(x)}
    if isinstance(tools := unpacked(body.get("tools")), list) and isinstance(body["tools"], str):
        # LLaMA-Factory and ms-swift store them as text, and may leave out OpenAI's wrapper.
        body["tools"] = [{"type": "function", "function": x} if "name" in _set_in(x) else x for x in tools]
    turns, used = read_turns(fields)
    turns, reply = without_reply(turns)
    if reply is not None:
        row = dataclasses.replace(row, extras={REFERENCE: reply} | row.extras)
    row = _completed(row, body, turns, {*used, REFERENCE})
    if find(fields, *CONVERSATION_FIELDS, *PROMPT_FIELDS):
        return row
    if not (media := media_parts(row.body["messages"])):
        raise InvalidRequestError(
            "This row's prompt is empty, and it has no media. Add one, or remove the row."
        )
    if any(part["type"] == "audio" for part in media):  # A spoken question needs no text.
        return row
    return dataclasses.replace(
        row, warnings=(*row.warnings, "The prompt is empty, so only the media are sent.")
    )


def _completed(row: Row, body: Json, turns: list[Any], used: set[str]) -> Row:
    rest = {name: item for name, item in row.extras.items() if name not in used}
    turns, with_files = with_media(turns, rest)
    unsent = {name: item for name, item in rest.items() if name not in with_files and not is_empty(item)}
    warnings = tuple(unsent_media(turns, unsent))
    return dataclasses.replace(row, body=body | {"messages": turns}, unsent=tuple(unsent), warnings=warnings)


def _released_body(fields: Json) -> Json:
    names = REQUEST_FIELDS if isinstance(fields.get("audio"), dict) else REQUEST_FIELDS - {"audio"}
    body = {name: item for name, item in fields.items() if name in names and name not in LATER_FIELDS}
    if body.get("messages") is not None:
        return body
    given = [(kind, fields[kind]) for kind in MEDIA_KINDS if kind not in names and fields.get(kind)]
    parts = [
        {"type": kind, kind: x}
        for kind, files in given
        for x in (files if isinstance(files, list) else [files])
    ]
    return body | asking([*parts, {"type": "text", "text": fields.get("prompt")}])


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
