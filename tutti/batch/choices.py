"""The choices of a multiple-choice question, and which of them is its answer."""

import itertools
import re
import string
import unicodedata
from typing import Any

from tutti.batch.fields import find, is_empty, unpacked
from tutti.errors import InvalidRequestError, SetupError, quoted
from tutti.rest import Json

LETTERS = string.ascii_uppercase
CHOICE_FIELDS = ("choices", "choice", "options", "candidates")
ANSWER_FIELDS = ("answer", "correct_answer", "answer_key", "label", "reference_reply")
_MARK = r"(?<!\w)\(?{}[.):：．、）]"


def lettered(choice: Any, letter: str) -> str:
    return str(choice) if re.match(_MARK.format(letter), str(choice)) else f"{letter}. {choice}"


def read_choices(fields: Json) -> tuple[list[str], set[str]]:
    """Each choice with its letter, and the fields that they came from: one list, or a column for each."""
    if name := find(fields, *CHOICE_FIELDS):
        choices, used = _listed(unpacked(fields[name]), name), {name}
    else:
        columns = [find(fields, x, f"option_{x}", f"choice_{x}") for x in LETTERS.lower()]
        names = list(filter(None, itertools.takewhile(bool, columns)))
        if len(names) < 2:
            return [], set()
        if any(columns[len(names) : len(names) + 2]):
            raise InvalidRequestError(
                f"Choice {LETTERS[len(names)]} is empty, and a later one is not. Fill it."
            )
        choices, used = [fields[name] for name in names], set(names)
    if not 2 <= len(choices) <= len(LETTERS) or any(
        is_empty(x) or isinstance(x, dict | list) for x in choices
    ):
        raise InvalidRequestError(f"The choices are {quoted(choices)}. Give a list of 2 to 26 texts.")
    return list(map(lettered, choices, LETTERS)), used


def _listed(value: Any, name: str) -> list[Any]:
    if isinstance(value, str):
        return choices_in(value) or [line.strip() for line in value.splitlines() if line.strip()]
    if isinstance(value, dict):
        by_letter = {key.strip().upper(): x for key, x in value.items() if not is_empty(x)}
        if sorted(by_letter) == list(LETTERS[: len(by_letter)]):
            return [by_letter[letter] for letter in sorted(by_letter)]
    if not isinstance(value, list):
        raise InvalidRequestError(f"{quoted(name)} is {quoted(value)}. Give a list of the choices.")
    return value


def choices_in(text: str) -> list[str]:
    """The choices that a text lists, as in "A. red B. blue". Those that start a line are preferred."""
    for mark in (rf"(?m)^[ \t]*{_MARK}", _MARK):
        # The last "A." before a "B." starts them, since the question may mention plan A.
        for first in reversed(list(re.finditer(mark.format("A"), text))):
            starts = [first.start()]
            for letter in LETTERS[1:]:
                if not (found := re.compile(mark.format(letter)).search(text, starts[-1] + 1)):
                    break
                starts.append(found.start())
            if len(starts) > 1:
                return [
                    text[a:b].strip().partition("\n")[0] for a, b in itertools.pairwise([*starts, len(text)])
                ]
    return []


def letter_of_answer(answer: Any, choices: list[str], first_index: int | None) -> str:
    """`answer` is a letter, a choice's text, or with `first_index` a choice's number."""
    letters, text = LETTERS[: len(choices)], _plain(answer)
    is_number = bool(re.fullmatch(r"\d{1,2}", text))
    if is_number and first_index is not None:
        found = [letter for index, letter in enumerate(letters, first_index) if index == int(text)]
    elif (alone := re.fullmatch(r"(?:(?:the )?answer(?: is)?)?\W*([a-z])\W*", text)) and alone[
        1
    ].upper() in letters:
        found = [alone[1].upper()]
    else:
        found = [
            letter for letter, choice in zip(letters, choices, strict=True) if text in _spellings(choice)
        ]
        if not found and (marked := re.match(r"\(?([A-Z])[.):] ", str(answer))) and marked[1] in letters:
            found = [marked[1]]
        if not found and is_number and int(text) <= len(choices):
            # Another row's number may be the text of a wrong choice, so no row can be trusted.
            raise SetupError(
                f"The answer is the number {text}. Pass --first-index 0 or 1 to say how choices are counted."
            )
    if len(found) != 1:
        raise InvalidRequestError(
            f"The answer {quoted(answer)} is not one of the choices A to {letters[-1]}. Give its letter."
        )
    return found[0]


def _spellings(choice: str) -> tuple[str, str]:
    return _plain(choice), _plain(re.sub(_MARK.format("[A-Z]"), "", choice, count=1))


def _plain(value: Any) -> str:
    text = " ".join(unicodedata.normalize("NFKC", str(value)).lower().split())
    return re.sub(r"(?<=\d)\.0$|\.$", "", text)
