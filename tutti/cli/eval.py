"""`tutti eval`: a model's accuracy on multiple-choice questions."""

import argparse
import collections
import json
import sys
from pathlib import Path

from tutti.batch import scoring
from tutti.batch.fields import find, plain_name
from tutti.batch.media import media_parts
from tutti.batch.questions import Question, read_questions
from tutti.batch.results import RESULTS
from tutti.batch.rows import Row, place_of
from tutti.cli.batch import Source, add_job_arguments, answer, name_unsent
from tutti.cli.terminal import harmless, table
from tutti.errors import SetupError, TuttiError, file_errors, quoted
from tutti.rest import Json

SCORES = "scores.jsonl"
SUMMARY = "summary.json"
# Enough for a lead-in, such as "The correct answer is", and the letter.
_MAX_TOKENS = 16
# Below this probability for all letters together, the model was going to write something else.
_UNLIKELY = 0.1
_ERRORS_SHOWN = 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s FILE [VIDEOS] --output-dir DIR [options]"
    add = parser.add_argument
    add("file", type=Path, metavar="FILE", help="a batch file whose rows have choices and an answer")
    add(
        "videos",
        type=Path,
        nargs="?",
        metavar="VIDEOS",
        help="for rows with a video_id (default: Videos, beside FILE)",
    )
    add("--group-by", action="append", metavar="FIELD", help="repeatable (default: fields such as category)")
    add("--first-index", type=int, choices=(0, 1), help="for answers that are numbers: the first choice's")
    add_job_arguments(parser)
    add(
        "--no-use-audio-in-video",
        action="store_false",
        dest="use_audio_in_video",
        default=None,
        help="leave out the audio track in a set with video_id, which otherwise uses it",
    )
    parser.set_defaults(temperature=0.0, max_tokens=_MAX_TOKENS, text_only=True)


def run(args: argparse.Namespace) -> int:
    if args.videos and not args.videos.is_dir():
        raise SetupError(f"{quoted(str(args.videos), 200)} is not a folder. Give the folder of the videos.")
    questions = read_questions(args.file, args.videos, args.first_index)
    fields = _groups(args.group_by, questions)
    if all(question.row.problem for question in questions):
        first = questions[0].row
        raise SetupError(
            f"No row of {quoted(str(args.file), 200)} can be asked. Line {first.line}: {first.problem}"
        )
    if args.use_audio_in_video is None and any(find(x.row.extras, "video_id") for x in questions):
        args.use_audio_in_video = True
    name_unsent(name for x in questions if x.answer for name in x.row.unsent if name not in x.used)
    rows = _by_media(questions)
    with file_errors(f"Cannot write to {args.output_dir}"):
        # A run that stops must not leave an earlier run's figures beside its own results.
        for name in (SCORES, SUMMARY):
            (args.output_dir / name).unlink(missing_ok=True)
    progress = answer(args, Source(lambda: iter(rows), len(rows), args.file.parent))
    print(progress.summary(args.output_dir / RESULTS), end="\n\n", file=sys.stderr)
    lines, summary = _write_scores(args.output_dir, questions, fields)
    if not summary["overall"]["scored"]:
        raise TuttiError(f"No question was answered, so there is no accuracy.\n{_failures(lines)}")
    print("\n\n".join(filter(None, [_table(summary), _notes(lines), _failures(lines)])))
    return 1 if summary["overall"]["failed"] else 0


def _groups(wanted: list[str] | None, questions: list[Question]) -> list[str]:
    if wanted is None:
        return scoring.group_fields(questions)
    names = {plain_name(name): name for question in questions for name in question.row.extras}
    if missing := [name for name in wanted if plain_name(name) not in names]:
        raise SetupError(
            f"No row has a field {quoted(missing[0])}. --group-by takes {quoted([*names.values()], 300)}."
        )
    return [names[plain_name(name)] for name in wanted]


def _by_media(questions: list[Question]) -> list[Row]:
    """Questions about one file follow each other, so that it is still in the server's cache."""
    by_media = collections.defaultdict(list)
    for question in questions:
        turns = [] if question.row.problem else question.row.body["messages"]
        by_media[hash(repr(media_parts(turns)))].append(question.row)
    return [row for rows in by_media.values() for row in rows]


def _write_scores(folder: Path, questions: list[Question], fields: list[str]) -> tuple[list[Json], Json]:
    with file_errors(f"Cannot write to {folder}", "Mend that and run the same command again."):
        with (folder / RESULTS).open("rb") as results:
            lines = [
                scoring.score(x, json.loads(result)) for x, result in zip(questions, results, strict=True)
            ]
        summary = scoring.summary(zip(questions, lines, strict=True), fields)
        (folder / SCORES).write_text("".join(json.dumps(line) + "\n" for line in lines))
        (folder / SUMMARY).write_text(json.dumps(summary, indent=2) + "\n")
    return lines, summary


def _table(summary: Json) -> str:
    rows = [
        ("group", "accuracy", "95% interval", "correct", "chance", "failed"),
        _cells("overall", summary["overall"]),
    ]
    for name, groups in summary["groups"].items():
        rows += [_cells(" ".join(f"{name}: {value}".split())[:60], tally) for value, tally in groups.items()]
    return table(rows)


def _cells(name: str, tally: Json) -> tuple[str, str, str, str, str, str]:
    if not tally["scored"]:
        return name, "-", "-", "-", "-", f"{tally['failed']:,}"
    low, high = tally["interval"]
    counts = f"{tally['correct']:,} of {tally['scored']:,}"
    return (
        name,
        f"{tally['accuracy']:.1%}",
        f"{low:.1%} to {high:.1%}",
        counts,
        f"{tally['chance']:.1%}",
        f"{tally['failed']:,}",
    )


def _notes(lines: list[Json]) -> str:
    found = [line["probabilities"] for line in lines if not line["error"]]
    notes = []
    if unlikely := sum(sum(x.values()) < _UNLIKELY for x in found if x):
        notes.append(
            f"In {unlikely:,} of the replies, all letters together had a probability below {_UNLIKELY:.0%}. "
            "The likeliest letter still counts."
        )
    if stored := found.count(None):
        notes.append(
            f"{stored:,} of the replies have no probabilities, so the letter was read from their text."
        )
    return "\n".join(notes)


def _failures(lines: list[Json]) -> str:
    failed = [line for line in lines if line["error"]]
    if not failed:
        return ""
    by_message = collections.defaultdict(list)
    for line in failed:
        by_message[line["error"]["message"]].append(place_of(line["row"], line["line"]))
    text = [f"{len(failed):,} of {len(lines):,} rows failed, and are not scored. {SCORES} has each one."]
    for message, places in sorted(by_message.items(), key=lambda item: -len(item[1]))[:_ERRORS_SHOWN]:
        more = f" and {len(places) - 1:,} more" if places[1:] else ""
        text.append(f"  {places[0]}{more}: {message}")
    return harmless("\n".join(text))
