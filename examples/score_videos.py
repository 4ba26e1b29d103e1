"""Scores a model on multiple-choice questions about videos, including their audio.

    python examples/score_videos.py qa.json Videos --output-dir scores --model Qwen/Qwen2.5-Omni-7B

qa.json is an array of objects with video_id, Question, Choice, Answer, Type, video_category and
video_duration. The videos are at Videos/ID/ID_video.mp4. Other flags are passed to `tutti batch`. To resume
an interrupted run, run the same command again.
"""

import argparse
import collections
import json
import re
import subprocess
import sys
from pathlib import Path

GROUPS = ("Type", "video_category", "video_duration")
FIELDS = ("video_id", "Question", "Choice", "Answer", *GROUPS)
INSTRUCTION = "Answer with the letter of the best choice, and nothing else."
# The strictest pattern is first. "A" is also a word, so in a sentence it needs brackets or a keyword.
LETTER_PATTERNS = (
    r"^\W*([A-Za-z])\W*$",
    r"^\W*([A-Z])(?:[.):,*]|\s*\n)",
    r"(?i:answer|choice|option)(?: is| would be)?\W+([A-Z])\b(?! [a-z])",
    r"\(([A-Z])\)",
    r"\b([B-H])\b",
)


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
        *(map(lettered, choices, "ABCDEFGH") if isinstance(choices, list) else [str(choices)]),
    ]
    video = videos.resolve() / str(question["video_id"]) / f"{question['video_id']}_video.mp4"
    parts = [
        {"type": "video", "video": str(video)},
        {"type": "text", "text": "\n".join([*lines, INSTRUCTION])},
    ]
    return {**{name: question[name] for name in FIELDS}, "messages": [{"role": "user", "content": parts}]}


def lettered(choice, letter):
    return choice if re.match(rf"\(?{letter}[.):]", str(choice)) else f"{letter}. {choice}"


def letter_in(text):
    found = (re.search(pattern, text.strip()) for pattern in LETTER_PATTERNS)
    return next((match[1].upper() for match in found if match), None)


def score(results):
    """Counts correct and total answers for each group and value. A failed request counts as wrong."""
    counts = collections.defaultdict(lambda: [0, 0])
    for result in results:
        is_right = letter_in(result.get("text", "")) == letter_in(result["Answer"])
        for key in [("overall", ""), *((group, str(result[group])) for group in GROUPS)]:
            counts[key][0] += is_right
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
    lines, answers = args.output_dir / "rows.jsonl", args.output_dir / "results.jsonl"
    lines.write_text("".join(json.dumps(batch_line(x, args.videos)) + "\n" for x in questions))
    flags = ["--text-only", "--use-audio-in-video", "--temperature", "0", "--max-tokens", "16", *extra]
    status = subprocess.call([sys.executable, "-m", "tutti", "batch", lines, "-o", args.output_dir, *flags])
    results = list(map(json.loads, answers.read_bytes().splitlines())) if answers.exists() else []
    # 1 means that every request was tried and some failed. Any other error means an incomplete run.
    if status not in (0, 1) or len(results) < len(questions):
        return status or 1
    print()
    for (group, value), (right, asked) in score(results):
        print(f"{group:<16}{value:<28}{right / asked:7.1%}  {right} of {asked}")
    failed = sum(bool(result["error"]) for result in results)
    unread = sum(not letter_in(result["text"]) for result in results if not result["error"])
    print(f"\nCounted as wrong: {failed} that failed, and {unread} with no letter in the reply.")
    return status


if __name__ == "__main__":
    sys.exit(main())
