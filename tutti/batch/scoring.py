"""From a reply to the letter that the model chose, and from those to accuracy."""

import collections
import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from tutti.batch.choices import CHOICE_FIELDS
from tutti.batch.fields import PROMPT_FIELDS, is_empty, plain_name
from tutti.batch.questions import Question
from tutti.rest import Json

_Z_95 = 1.959964
_MOST_GROUPS = 30
_GROUP_NAME = re.compile(r"(\w+_)?(type|category|group|task|subject|domain|difficulty)|video_duration")
# What a model may write before its letter, such as "Answer:" or "The best choice is (".
_LEAD_IN = re.compile(
    r"[\W_]*((the )?(correct |best |right |final )?(answer|choice|option|letter)( is| would be)?"
    r"|(正确)?答案[是为]?)?[\W_]*",
    re.IGNORECASE,
)
# The strictest pattern is first. "A" is also a word, so in a sentence it needs brackets or a keyword.
_LETTER_PATTERNS = (
    r"^\W*([A-Za-z])\W*$",
    r"^\W*([A-Z])(?:[.):,*]|\s*\n)",
    r"(?i:answer|choice|option)(?: is| would be)?\W+([A-Z])\b(?! [a-z])",
    r"\(([A-Z])\)",
    r"\b([B-H])\b",
)


def letter_in(text: str) -> str | None:
    """The letter in a reply's text, for a stored result that has no probabilities."""
    found = (re.search(pattern, text.strip()) for pattern in _LETTER_PATTERNS)
    return next((match[1].upper() for match in found if match), None)


def letter_probabilities(tokens: list[Json], letters: str) -> dict[str, float]:
    """Each letter's probability where the reply most likely has one: at its start, or after a lead-in."""
    places, before = [], ""
    for token in tokens:
        if _LEAD_IN.fullmatch(before.rpartition("</think>")[2]):
            place = dict.fromkeys(letters, 0.0)
            for entry in token["top_logprobs"]:
                if (letter := entry["token"].removeprefix(" ")) in place:
                    place[letter] += math.exp(entry["logprob"])
            places.append(place)
        before += token["token"]
    return max(places, key=lambda place: sum(place.values()))


def score(question: Question, result: Json) -> Json:
    """A line of scores.jsonl."""
    row = question.row
    line = {"row": row.number, "line": row.line, "answer": question.answer or None}
    if error := {"code": "bad_row", "message": row.problem} if row.problem else result.get("error"):
        return line | {"choice": None, "correct": None, "probabilities": None, "error": error}
    tokens = (result.get("logprobs") or {}).get("content")
    found = letter_probabilities(tokens, question.letters) if tokens else None
    choice = max(found, key=found.__getitem__) if found else letter_in(result["text"])
    return line | {
        "choice": choice,
        "correct": choice == question.answer,
        "probabilities": found,
        "error": None,
    }


def wilson_interval(right: int, count: int) -> tuple[float, float]:
    """The 95% interval of a proportion. Unlike the normal one, it holds for small sets and near 0 and 1."""
    centre, weight = right + _Z_95**2 / 2, count + _Z_95**2
    spread = _Z_95 * math.sqrt(right * (count - right) / count + _Z_95**2 / 4)
    return max(0.0, (centre - spread) / weight), min(1.0, (centre + spread) / weight)


@dataclass
class Tally:
    correct: int = 0
    scored: int = 0
    failed: int = 0
    # How many a random choice would get right.
    by_chance: float = 0

    def add(self, question: Question, line: Json) -> None:
        if line["error"]:
            self.failed += 1
        else:
            self.scored += 1
            self.correct += line["correct"]
            self.by_chance += 1 / len(question.letters)

    def as_json(self) -> Json:
        counts = {"correct": self.correct, "scored": self.scored, "failed": self.failed}
        if not self.scored:
            return counts | {"accuracy": None, "interval": None, "chance": None}
        interval = wilson_interval(self.correct, self.scored)
        return counts | {
            "accuracy": self.correct / self.scored,
            "interval": interval,
            "chance": self.by_chance / self.scored,
        }


def group_fields(questions: Sequence[Question]) -> list[str]:
    """The user's fields that sort questions into groups: by their name, or since their values repeat."""
    values: dict[str, list[str]] = collections.defaultdict(list)
    for question in questions:
        for name in question.row.unsent:
            if question.answer and name not in question.used:
                values[name].append(str(question.row.extras[name]))
    return [name for name, found in values.items() if _is_group(plain_name(name), found)]


def _is_group(name: str, values: list[str]) -> bool:
    if _GROUP_NAME.fullmatch(name):
        return True
    is_few = 1 < len(set(values)) <= min(_MOST_GROUPS, len(values) / 2)
    return is_few and name not in (*CHOICE_FIELDS, *PROMPT_FIELDS) and not name.endswith("_id")


def summary(scored: Iterable[tuple[Question, Json]], fields: Sequence[str]) -> Json:
    """The content of summary.json."""
    overall = Tally()
    groups: dict[str, dict[str, Tally]] = {name: collections.defaultdict(Tally) for name in fields}
    for question, line in scored:
        overall.add(question, line)
        for name, tallies in groups.items():
            given = question.row.extras.get(name)
            # A question may have several tags.
            for value in given if isinstance(given, list) and given else [given]:
                tallies["(none)" if is_empty(value) else str(value).strip()].add(question, line)
    by_group = {name: {x: tallies[x].as_json() for x in sorted(tallies)} for name, tallies in groups.items()}
    return {"overall": overall.as_json(), "groups": by_group}
