"""Reads a set of multiple-choice questions as batch rows, each with its right answer."""

import dataclasses
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tutti.batch.choices import ANSWER_FIELDS, LETTERS, choices_in, letter_of_answer, read_choices
from tutti.batch.fields import find
from tutti.batch.media import media_parts, parts_of
from tutti.batch.rows import Row, place_of, read_rows
from tutti.errors import InvalidRequestError, SetupError, quoted
from tutti.rest import Json

INSTRUCTION = "Answer with the letter of the best choice, and nothing else."


@dataclass(frozen=True)
class Question:
    row: Row
    # Both are empty if the row has a problem.
    letters: str = ""
    answer: str = ""
    # The fields that hold its choices and its answer.
    used: frozenset[str] = frozenset()


def read_questions(path: Path, videos: Path | None = None, first_index: int | None = None) -> list[Question]:
    """`videos` has the video of each row that has only a `video_id`."""
    questions = []
    for row in read_rows(path):
        # An answer that `tutti batch` wrote is never one to replace.
        row = dataclasses.replace(row, released_body={})
        try:
            questions.append(_question(row, (videos or path.parent / "Videos").resolve(), first_index))
        except SetupError as error:
            raise SetupError(
                f"{quoted(str(path), 200)}, {place_of(row.number, row.line)}: {error.message}"
            ) from None
    return questions


def _question(row: Row, videos: Path, first_index: int | None) -> Question:
    if row.problem:
        return Question(row)
    try:
        row, choices, used = _asked(row, videos)
        if not (name := find(row.extras, *ANSWER_FIELDS)):
            raise InvalidRequestError('This row has no "answer". Add the letter of the right choice.')
        answer = letter_of_answer(row.extras[name], choices, first_index)
    except InvalidRequestError as error:
        return Question(dataclasses.replace(row, problem=error.message))
    return Question(row, LETTERS[: len(choices)], answer, frozenset({*used, name}))


def _asked(row: Row, videos: Path) -> tuple[Row, list[str], set[str]]:
    """The row with its video, its choices and the instruction in its last message."""
    turns = row.body.get("messages")
    if not isinstance(turns, list) or not turns or not isinstance(last := turns[-1], dict):
        raise InvalidRequestError("This row has no messages. Add its question.")
    parts = parts_of(last)
    text = "\n".join(map(_text, parts))
    choices, used = read_choices(row.extras)
    # Bare letters stand for choices that are in the picture or the recording.
    is_shown = all(
        x in text or x == f"{letter}. {letter}" for x, letter in zip(choices, LETTERS, strict=False)
    )
    is_shown = is_shown or (len(choices_in(text)) == len(choices) and all(x[3:] in text for x in choices))
    lines = [*([] if is_shown else choices), *([] if INSTRUCTION in text else [INSTRUCTION])]
    if not (choices := choices or choices_in(text)):
        raise InvalidRequestError(
            'This row has no choices. Add a list "choices", or put them in the question: "A. red B. blue".'
        )
    if lines:
        joins = bool(parts and _text(parts[-1]))
        ending = {"type": "text", "text": "\n".join([_text(parts[-1]), *lines] if joins else lines)}
        parts = [*parts[: -1 if joins else None], ending]
    if (name := find(row.extras, "video_id")) and not media_parts(turns):
        parts = [{"type": "video", "video": str(video_path(videos, row.extras[name]))}, *parts]
    body = row.body | {"messages": [*turns[:-1], last | {"content": parts}]}
    return dataclasses.replace(row, body=body, unhashed=_scoring_fields(body, len(choices))), choices, used


def _text(part: Any) -> str:
    return text if isinstance(part, dict) and isinstance(text := part.get("text"), str) else ""


def video_path(videos: Path, video_id: object) -> Path:
    flat = videos / f"{video_id}.mp4"
    return flat if os.path.exists(flat) else videos / str(video_id) / f"{video_id}_video.mp4"  # noqa: PTH110


def _scoring_fields(body: Json, count: int) -> Json:
    # With min_tokens, even a model that would say nothing gives the letters' probabilities once.
    fields = {"logprobs": True, "logprob_tokens": list(LETTERS[:count]), "min_tokens": 1}
    return fields if body.get("chat_template_kwargs") else fields | {"reasoning_effort": "none"}
