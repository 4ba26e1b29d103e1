import argparse
import asyncio
import json
import math

import pytest

from tests.gateway.scripted import ACCEPTED, DONE, Stage, gateway
from tests.support.processes import run_tutti
from tutti.batch.questions import INSTRUCTION
from tutti.batch.rows import asking
from tutti.cli import batch as batch_command
from tutti.cli import eval as eval_command
from tutti.errors import InvalidRequestError, SetupError
from tutti.v1.thinker_pb2 import TextDelta, ThinkResponse, TokenLogprob


class Leaning(Stage):
    """A thinker that says "No", and leans towards the letter that its prompt starts with. It refuses "X"."""

    def __init__(self):
        super().__init__("thinker", self._lean)

    async def _lean(self, requests, write):
        start = self.starts[-1]
        if (first := start.prompt.messages[0].parts[0].text[0]) == "X":
            raise InvalidRequestError("Refused.")
        letters = start.sampling.logprob_tokens
        listed = [
            TokenLogprob(token=f" {x}".encode(), logprob=math.log(0.2 if x == first else 0.1))
            for x in letters
        ]
        await write(ACCEPTED["thinker"])
        await write(ThinkResponse(delta=TextDelta(text="No", logprob={"token": b"No"}, top_logprobs=listed)))
        await write(ThinkResponse(done=DONE))


def write_set(folder, *rows):
    lines = [
        {"prompt": text, "choices": ["x", "y"], "answer": answer, "topic": topic}
        for text, answer, topic in rows
    ]
    (folder / "input").write_text("\n".join(map(json.dumps, lines)))


def lines_of(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


async def run_here(folder, apis, *flags, command=eval_command):
    command.add_arguments(parser := argparse.ArgumentParser())
    places = folder / "input", "-o", folder / "out", "--url", apis.http.base_url
    return await asyncio.to_thread(command.run, parser.parse_args(list(map(str, (*places, *flags)))))


async def test_accuracy_by_group_with_failed_rows_apart_and_a_corrected_label(tmp_path, capsys):
    rows = [
        ("A?", "A", "cats"),
        ("B?", "B", "cats"),
        ("B!", "A", "dogs"),
        ("X?", "A", "owls"),
        ("A!", "Z", "dogs"),
    ]
    write_set(tmp_path, *rows)
    async with gateway(thinker := Leaning()) as apis:
        assert await run_here(tmp_path, apis, "--group-by", "Topic") == 1
        assert [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()][1:9] == [
            "overall 66.7% 20.8% to 93.9% 2 of 3 50.0% 2",
            "topic: cats 100.0% 34.2% to 100.0% 2 of 2 50.0% 0",
            "topic: dogs 0.0% 0.0% to 79.3% 0 of 1 50.0% 1",
            "topic: owls - - - - 1",
            "",
            "2 of 5 rows failed, and are not scored. scores.jsonl has each one.",
            "line 4: Refused.",
            "line 5: The answer 'Z' is not one of the choices A to B. Give its letter.",
        ]
        assert [line["choice"] for line in lines_of(tmp_path / "out/scores.jsonl")] == [
            "A",
            "B",
            "B",
            None,
            None,
        ]
        thinker.starts.clear()
        write_set(tmp_path, *rows[:2], ("B!", "B", "dogs"), ("A.", "A", "dogs"), ("A!", "A", "dogs"))
        assert await run_here(tmp_path, apis) == 0
    summary = json.loads((tmp_path / "out/summary.json").read_text())
    assert (len(thinker.starts), summary["overall"]["accuracy"], list(summary["groups"])) == (2, 1, ["topic"])


async def test_a_run_in_which_every_row_is_refused_has_no_accuracy(tmp_path):
    write_set(tmp_path, ("X?", "A", "cats"), ("X!", "B", "cats"))
    async with gateway(Leaning()) as apis:
        flags = "-o", tmp_path / "out", "--url", apis.http.base_url
        result = await asyncio.to_thread(run_tutti, "eval", tmp_path / "input", *flags)
    assert (result.returncode, result.stdout) == (1, "")
    assert "no accuracy" in result.stderr
    assert "line 1 and 1 more: Refused." in result.stderr


async def test_answers_that_the_released_script_stored_are_kept_and_read_from_their_text(tmp_path, capsys):
    """That script ran `tutti batch` with these flags, on a row like this."""
    text = f"Which?\nA. Bye\nB. Hello\n{INSTRUCTION}"
    row = asking([{"type": "text", "text": text}]) | {"Choice": ["Bye", "Hello"], "Answer": "B"}
    (tmp_path / "input").write_text(json.dumps(row))
    async with gateway(thinker := Leaning()) as apis:
        await run_here(
            tmp_path, apis, "--text-only", "--temperature", 0, "--max-tokens", 16, command=batch_command
        )
        results = tmp_path / "out/results.jsonl"
        results.write_text(results.read_text().replace('"No"', '"It is (B)"'))
        assert await run_here(tmp_path, apis) == 0
    assert (len(thinker.starts), lines_of(tmp_path / "out/scores.jsonl")[0]["correct"]) == (1, True)
    assert "read from their text" in capsys.readouterr().out


async def test_a_file_that_is_no_set_of_questions_reaches_no_server(tmp_path):
    (tmp_path / "input").write_text("Hello\n")
    async with gateway(Leaning()) as apis:
        with pytest.raises(SetupError, match=r"No row .* Line 1: This row has no choices"):
            await run_here(tmp_path, apis)
