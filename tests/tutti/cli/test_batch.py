import argparse
import asyncio
import collections
import contextlib
import gc
import json
import tracemalloc
import wave

import httpx
import pytest

from tests.gateway.scripted import ACCEPTED, DONE, Stage, for_ever, gateway, until
from tests.support import clips
from tests.support.processes import Process, run_tutti
from tutti.batch.job import Job, Options
from tutti.batch.results import Results
from tutti.batch.rows import asking, read_rows
from tutti.cli import batch as batch_command
from tutti.cli import server
from tutti.errors import UnavailableError
from tutti.v1.stage_pb2 import MODALITY_IMAGE
from tutti.v1.thinker_pb2 import TextDelta, ThinkResponse


class Echo(Stage):
    """A thinker that shouts its prompt back, once `before(prompt)` has returned."""

    def __init__(self, before=lambda prompt: asyncio.sleep(0)):
        super().__init__("thinker", self._echo)
        self._before = before
        self.answered = collections.Counter()

    async def _echo(self, requests, write):
        prompt = self.starts[-1].prompt.messages[0].parts[0].text
        await self._before(prompt)
        await write(ACCEPTED["thinker"])
        await write(ThinkResponse(delta=TextDelta(text=prompt.upper())))
        self.answered[prompt] += 1
        await write(ThinkResponse(done=DONE))


def results_in(folder):
    return [json.loads(line) for line in (folder / "out" / "results.jsonl").read_bytes().splitlines()]


def arguments(folder, apis, *flags):
    return "batch", folder / "input", "--output-dir", folder / "out", "--url", apis.http.base_url, *flags


async def batch(folder, apis, *flags):
    return await asyncio.to_thread(run_tutti, *arguments(folder, apis, *flags))


async def batch_here(folder, apis, *flags):
    """The exit status, without the cost of a process."""
    batch_command.add_arguments(parser := argparse.ArgumentParser())
    args = parser.parse_args(list(map(str, arguments(folder, apis, *flags)[1:])))
    return await asyncio.to_thread(batch_command.run, args)


def test_a_mixed_file_is_answered_in_text_and_speech(compact, tmp_path):
    (tmp_path / "question.wav").write_bytes(clips.question("What is the capital of France?"))
    rows = [
        asking([{"type": "audio", "audio": "question.wav"}]) | {"topic": "maps", "text": "mine"},
        {"prompt": "Hi", "image": "lost.png", "topic": "pictures"},
        {"custom_id": "x", "url": "/v1/chat/completions", "body": asking("Hi") | {"modalities": ["text"]}},
        {"custom_id": "y", "url": "/v1/chat/completions", "body": asking("Hi") | {"temperature": -1}},
    ]
    (tmp_path / "input").write_text("\n\n".join(map(json.dumps, rows)))
    flags = "--url", compact.url, "--max-tokens", 10, "--temperature", 0
    result = run_tutti("batch", tmp_path / "input", "--output_dir", tmp_path / "out", *flags)
    spoken, lost, plain, refused = results_in(tmp_path)
    assert result.returncode == 1
    assert "line 3: There is no file 'lost.png'" in result.stderr
    assert "Paris" in spoken["text"] == (tmp_path / "out" / "00001.txt").read_text()
    assert (spoken["topic"], spoken["input_text"], spoken["error"]) == ("maps", "mine", None)
    with wave.open(str(tmp_path / "out" / spoken["wav"])) as file:
        assert file.getnframes() > file.getframerate()
    assert (lost["line"], lost["topic"], "text" in lost) == (3, "pictures", False)
    assert (plain["custom_id"], "wav" in plain) == ("x", False)
    assert plain["response"]["body"]["choices"][0]["message"]["content"] == plain["text"]
    assert (refused["response"]["status_code"], "temperature" in refused["error"]["message"]) == (400, True)
    lines = [line.split() for line in result.stdout.splitlines()]
    tokens = spoken["usage"]["completion_tokens"] + plain["usage"]["completion_tokens"]
    assert lines[1][:3] == ["thinker", "2", str(tokens)]
    assert ["talker", "->", "code2wav"] in [line[:3] for line in lines]


@pytest.mark.slow
def test_it_starts_its_own_stages(tmp_path):
    (tmp_path / "input").write_text("Hello\nGoodbye\n")
    flags = "--model", "compact", "--text-only", "--asr-model", "none", "--thinker-max-model-len", 40
    result = run_tutti("batch", tmp_path / "input", "-o", tmp_path / "out", *flags, "--temperature", 0)
    assert result.returncode == 0, result.stderr
    assert [row["usage"]["total_tokens"] for row in results_in(tmp_path)] == [40, 40]


async def test_a_line_is_answered_again_only_if_its_files_have_changed(tmp_path):
    thinker = Echo()
    thinker.info.inputs.append(MODALITY_IMAGE)
    rows = [asking([{"text": name}, {"image": name}]) for name in ("same", "changed", "deleted")]
    (tmp_path / "input").write_text("\n".join(map(json.dumps, rows)))
    for name in ("same", "changed", "deleted"):
        (tmp_path / name).write_bytes(b"old")
    async with gateway(thinker) as apis:
        assert await batch_here(tmp_path, apis) == 0
        (tmp_path / "same").write_bytes(b"old")
        (tmp_path / "changed").write_bytes(b"new")
        (tmp_path / "deleted").unlink()
        assert await batch_here(tmp_path, apis) == 0
    assert thinker.answered == {"same": 1, "changed": 2, "deleted": 1}
    assert [row["text"] for row in results_in(tmp_path)] == ["SAME", "CHANGED", "DELETED"]


async def test_after_a_kill_no_line_is_repeated_or_lost(tmp_path):
    stuck = {"p3", "p7"}
    thinker = Echo(lambda prompt: for_ever() if prompt in stuck else asyncio.sleep(0))
    prompts = [f"p{number}" for number in range(20)]
    (tmp_path / "input").write_text("\n".join(prompts))
    path = tmp_path / "out" / "results.jsonl"
    async with gateway(thinker) as apis:
        with Process(*arguments(tmp_path, apis, "--concurrency", 3)) as first:
            await until(lambda: path.exists() and path.read_bytes().count(b"\n") == 18)
            assert "Another run" in (await batch(tmp_path, apis)).stderr
            first.popen.kill()
        with path.open("ab") as file:
            file.write(b'{"row": 4, "line": 4, "te')
        stuck.clear()
        result = await batch(tmp_path, apis)
    assert (result.returncode, "2 answered" in result.stdout, "18 done earlier" in result.stdout) == (
        0,
        True,
        True,
    )
    assert [row["text"] for row in results_in(tmp_path)] == [prompt.upper() for prompt in prompts]
    assert thinker.answered == dict.fromkeys(prompts, 1)


async def test_a_corrected_line_is_redone_and_another_input_is_refused(tmp_path):
    thinker = Echo()
    async with gateway(thinker) as apis:
        for last, status in [('{"prompt": "b"', 1), ('{"prompt": "b"}', 0), ('{"prompt": "c"}', 1)]:
            (tmp_path / "input").write_text('{"prompt": "a"}\n' + last)
            result = await batch(tmp_path, apis)
            assert result.returncode == status
    assert "row 2 was another request" in result.stderr
    assert [row["text"] for row in results_in(tmp_path)] == ["A", "B"]
    assert thinker.answered == {"a": 1, "b": 1}


async def test_a_line_is_tried_again_when_a_stage_goes_down(tmp_path):
    failures = {"once": 1, "always": 99}

    async def fail(prompt):
        failures[prompt] -= 1
        if failures[prompt] >= 0:
            raise UnavailableError("Going down.")

    (tmp_path / "input").write_text("once\nalways\n")
    async with gateway(Echo(fail)) as apis:
        assert (await batch(tmp_path, apis)).returncode == 1
    once, always = results_in(tmp_path)
    assert (once["text"], always["error"]["code"]) == ("ONCE", "stage_unavailable")


async def test_a_line_that_brings_a_stage_down_fails_alone(tmp_path):
    """Each of the others is still at work when the bad one comes, unless it is sent by itself."""
    waiting = set()

    async def crash(prompt):
        if prompt == "bad":
            await asyncio.sleep(0.1)
            for other in waiting:
                other.set()
            raise UnavailableError("Going down.")
        waiting.add(crashed := asyncio.Event())
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(crashed.wait(), 1)
            raise UnavailableError("Going down.")

    (tmp_path / "input").write_text("a\nbad\nb\n")
    async with gateway(Echo(crash)) as apis:
        await batch_here(tmp_path, apis)
    assert [row.get("text") for row in results_in(tmp_path)] == ["A", None, "B"]


async def test_a_kept_answer_takes_the_inputs_fields_as_they_are_now(tmp_path):
    thinker = Echo()
    line = {"custom_id": "x", "body": asking("b")}
    inputs = [
        [{"prompt": "a", "Answer": "A", "note": "old"}, line, {"no": "prompt"}],
        [{"prompt": "a", "Answer": "B", "text": "mine"}, line | {"custom_id": "y"}],
    ]
    async with gateway(thinker) as apis:
        for rows, gap, status in zip(inputs, ("\n", "\n\n"), (1, 0), strict=True):
            (tmp_path / "input").write_text(gap.join(map(json.dumps, rows)))
            assert await batch_here(tmp_path, apis) == status
    plain, openai = results_in(tmp_path)
    assert (plain["Answer"], plain["input_text"], plain["text"], "note" in plain) == ("B", "mine", "A", False)
    assert (openai["custom_id"], openai["line"], openai["id"]) == ("y", 3, "batch_req_2")
    assert thinker.answered == {"a": 1, "b": 1}


async def test_a_line_overrides_a_flag_under_any_alias(tmp_path):
    rows = [
        {"messages": None},
        {"sampling_params_list": [{"max_tokens": 2}]},
        {"extra_body": {"max_completion_tokens": 3}},
        {"max_tokens": 4, "mm_processor_kwargs": {"use_audio_in_video": False}},
    ]
    (tmp_path / "input").write_text("\n".join(json.dumps(row | {"prompt": "a"}) for row in rows))
    async with gateway(thinker := Echo()) as apis:
        assert await batch_here(tmp_path, apis, "--max-tokens", 1, "--use-audio-in-video") == 0
    assert sorted(start.sampling.max_tokens for start in thinker.starts) == [1, 2, 3, 4]


async def test_the_voice_is_asked_of_a_server_that_it_finds_running(tmp_path, monkeypatch):
    (tmp_path / "input").write_text("a\n")
    talker = Stage("talker", voices=["ann", "bob"])
    async with gateway(Stage("thinker"), talker, Stage("code2wav")) as apis:
        monkeypatch.setattr(server, "DoorSettings", lambda: apis.gateway.settings)
        assert await batch_here(tmp_path, apis, "--url", "", "--voice", "bob") == 0
    assert talker.starts[0].voice == "bob"
    assert (tmp_path / "out" / results_in(tmp_path)[0]["wav"]).read_bytes().startswith(b"RIFF")


async def test_a_server_that_stays_down_ends_the_run_and_fails_no_line(tmp_path):
    async def go_down(prompt):
        thinker.state = "loading"
        raise UnavailableError("Going down.")

    thinker = Echo(go_down)
    (tmp_path / "input").write_text("a\nb\n")
    async with gateway(thinker) as apis:
        result = await batch(tmp_path, apis, "--patience", 1)
    assert (result.returncode, "the same command goes on" in result.stderr) == (1, True)
    assert results_in(tmp_path) == []


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ((), "API key"),
        (("--api-key", "k", "--model", "x"), "Correct --model"),
        (("--device", "cpu"), "Drop it"),
    ],
)
async def test_an_error_that_would_fail_every_line_stops_it_at_once(tmp_path, flags, words):
    (tmp_path / "input").write_text("a\n")
    async with gateway(Echo(), api_key="k") as apis:
        (line,) = (await batch(tmp_path, apis, *flags)).stderr.splitlines()
    assert words in line


@pytest.mark.slow
async def test_memory_stays_flat_at_ten_times_the_lines(tmp_path):
    async def peak(rows):
        (tmp_path / "input").write_text(("word " * 2000 + "\n") * rows)
        async with httpx.AsyncClient(
            transport=httpx.MockTransport(answer), base_url="http://server"
        ) as client:
            tracemalloc.start()
            with Results(tmp_path / str(rows), rows) as results:
                job = Job(client, results, Options({}, speaks=False), tmp_path, "model", 1)
                await job.run(read_rows(tmp_path / "input"), 4, lambda *_: gc.collect(0))
                results.sort()
            most = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
        assert (tmp_path / str(rows) / "results.jsonl").stat().st_size > rows * 10_000
        return most

    def answer(request):
        choice = {"message": json.loads(request.content)["messages"][0], "finish_reason": "stop"}
        return httpx.Response(200, json={"choices": [choice], "usage": {}, "timings": {}})

    assert await peak(400) < 1.5 * await peak(40) + 400_000
