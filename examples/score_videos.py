"""Scores a model on multiple-choice questions about videos, including their audio.

    python examples/score_videos.py qa.json Videos --output-dir scores --model Qwen/Qwen2.5-Omni-7B

qa.json is an array of objects with video_id, Question, Choice, Answer, Type, video_category and
video_duration. The videos are at Videos/ID/ID_video.mp4. Other flags are passed to `tutti eval`, which also
reads qa.json itself. Unlike that command, this counts a failed request as wrong. To resume an interrupted
run, run the same command again.
"""

import argparse
import collections
import json
import subprocess
import sys
from pathlib import Path

from tutti.batch.choices import LETTERS, lettered
from tutti.batch.questions import INSTRUCTION, video_path
from tutti.batch.scoring import letter_in
from tutti.cli.eval import SCORES

GROUPS = ("Type", "video_category", "video_duration")
FIELDS = ("video_id", "Question", "Choice", "Answer", *GROUPS)


def read_questions(path):
    try:
        questions = json.loads(path.read_bytes())  # From bytes, json accepts a BOM and UTF-16.
    except (OSError, ValueError) as error:
        sys.exit(f"Cannot read {path}: {error}. It must be one JSON array.")
    if not isinstance(questions, list) or not questions:
        sys.exit(f"{path} must be a JSON array with at least one question.")
    for number, question in enumerate(questions, 1):
        given = question if isinstance(question, dict) else {}
        if missing := [name for name in FIELDS if given.get(name) in (None, "", [])]:
            sys.exit(f"Question {number} of {path} lacks {', '.join(missing)}. Add them.")
        if not letter_in(str(question["Answer"])):
            sys.exit(f"Question {number} of {path} has the Answer {question['Answer']!r}. Give its letter.")
    return questions


def batch_line(question, videos):
    choices = question["Choice"]
    lines = [
        str(question["Question"]),
        *(map(lettered, choices, LETTERS) if isinstance(choices, list) else [str(choices)]),
    ]
    video = video_path(videos.resolve(), question["video_id"])
    parts = [
        {"type": "video", "video": str(video)},
        {"type": "text", "text": "\n".join([*lines, INSTRUCTION])},
    ]
    return {**{name: question[name] for name in FIELDS}, "messages": [{"role": "user", "content": parts}]}


def score(questions, scores):
    """Counts correct and total answers for each group and value. A failed request counts as wrong."""
    counts = collections.defaultdict(lambda: [0, 0])
    for question, line in zip(questions, scores, strict=True):
        for key in [("overall", ""), *((group, str(question[group])) for group in GROUPS)]:
            counts[key][0] += bool(line["correct"])
            counts[key][1] += 1
    return sorted(counts.items(), key=lambda item: (("overall", *GROUPS).index(item[0][0]), item[0][1]))


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("questions", type=Path)
    parser.add_argument("videos", type=Path)
    parser.add_argument("--output-dir", type=Path, required=True)
    args, extra = parser.parse_known_args()
    # Group the questions by video, so that the video is still in the server's cache.
    questions = sorted(read_questions(args.questions), key=lambda question: str(question["video_id"]))
    args.output_dir.mkdir(parents=True, exist_ok=True)
    lines, scored = args.output_dir / "rows.jsonl", args.output_dir / SCORES
    lines.write_text("".join(json.dumps(batch_line(x, args.videos)) + "\n" for x in questions))
    scored.unlink(missing_ok=True)
    command = [sys.executable, "-m", "tutti", "eval", lines, "-o", args.output_dir, *extra]
    status = subprocess.call(command, stdout=subprocess.DEVNULL)
    scores = list(map(json.loads, scored.read_bytes().splitlines())) if scored.exists() else []
    # Without one answer there is no accuracy, and `tutti eval` has said why.
    if (failed := sum(bool(line["error"]) for line in scores)) == len(scores):
        return status or 1
    for (group, value), (right, asked) in score(questions, scores):
        print(f"{group:<16}{value:<28}{right / asked:7.1%}  {right} of {asked}")
    unread = sum(not line["choice"] for line in scores) - failed
    print(f"\nCounted as wrong: {failed} that failed, and {unread} with no letter in the reply.")
    return status


if __name__ == "__main__":
    sys.exit(main())
