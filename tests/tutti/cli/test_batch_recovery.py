"""`tutti batch` on a bad day: damaged output, a full disk, a frozen gateway."""

import asyncio
import json
import signal
import subprocess
import sys

import httpx
import pytest

from tests.gateway.scripted import HOST, Stage, for_ever, gateway, until, unused_port
from tests.support.processes import Process
from tests.tutti.cli.test_batch import Echo, arguments, batch_here, results_in
from tutti.batch.results import fingerprint
from tutti.batch.rows import asking
from tutti.errors import InvalidRequestError, SetupError
from tutti.v1.stage_pb2 import MODALITY_IMAGE


async def test_a_damaged_wav_is_made_again_and_a_damaged_txt_is_restored(tmp_path):
    (tmp_path / "input").write_text("\n".join("abcdef"))
    thinker, out = Stage("thinker"), tmp_path / "out"
    async with gateway(thinker, Stage("talker"), Stage("code2wav")) as apis:
        await batch_here(tmp_path, apis)
        whole = {file.name: file.read_bytes() for file in out.glob("0*")}
        (out / "00001.wav").unlink()
        (out / "00002.wav").write_bytes(b"")
        (out / "00003.wav").write_bytes(whole["00003.wav"][:-2])
        (out / "00004.txt").unlink()
        (out / "00005.txt").write_bytes(whole["00005.txt"][:2])
        (out / "00006.txt").write_bytes(b"My edit")
        assert await batch_here(tmp_path, apis) == 0
    assert sorted(start.prompt.messages[0].parts[0].text for start in thinker.starts[6:]) == ["a", "b", "c"]
    assert {file.name: file.read_bytes() for file in out.glob("0*")} == whole | {"00006.txt": b"My edit"}


async def test_a_row_that_now_fails_loses_its_old_files(tmp_path):
    async def refuse(requests, write):
        raise InvalidRequestError("Not a picture.")

    (tmp_path / "input").write_text('{"prompt": "a", "image": "a.png"}')
    for content, script, files in [(b"good", [], 2), (b"bad", [refuse], 0)]:
        (tmp_path / "a.png").write_bytes(content)
        thinker = Stage("thinker", *script)
        thinker.info.inputs.append(MODALITY_IMAGE)
        async with gateway(thinker, Stage("talker"), Stage("code2wav")) as apis:
            await batch_here(tmp_path, apis)
        assert len(list((tmp_path / "out").glob("00001.*"))) == files


async def test_an_answer_that_the_first_release_gave_without_the_media_is_replaced(tmp_path):
    (tmp_path / "input").write_text(json.dumps(asking("a") | {"images": ["a.png"]}))
    (tmp_path / "a.png").write_bytes(b"picture")
    sent = asking("a") | {"modalities": ["text"], "stream": False, "include_timings": True}
    record = {"row": 1, "text": "blind", "fingerprint": fingerprint(sent | {"model": "toy-thinker"}, [])}
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "results.jsonl").write_text(json.dumps(record) + "\n")
    thinker = Stage("thinker")
    thinker.info.inputs.append(MODALITY_IMAGE)
    async with gateway(thinker) as apis:
        assert await batch_here(tmp_path, apis) == 0
    assert thinker.starts[0].prompt.messages[0].parts[0].media.modality == MODALITY_IMAGE
    assert results_in(tmp_path)[0]["text"] == "Hello there."


async def test_an_answer_that_a_release_gave_without_a_later_field_is_kept(tmp_path):
    (tmp_path / "input").write_text("prompt,Min P\na,0.5\nb,0.5\n")
    sent = asking([{"type": "text", "text": "a"}]) | {"modalities": ["text"], "model": "toy-thinker"}
    digest = fingerprint(sent | {"stream": False, "include_timings": True}, [])
    record = {"row": 1, "line": 2, "prompt": "a", "Min P": "0.5", "text": "old", "fingerprint": digest}
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "results.jsonl").write_text(json.dumps(record) + "\n")
    async with gateway(thinker := Echo()) as apis:
        for _ in range(2):
            assert await batch_here(tmp_path, apis) == 0
    kept = results_in(tmp_path)[0]
    assert [warning["code"] for warning in kept.pop("warnings")] == ["not_sent"]
    assert (kept, [start.sampling.min_p for start in thinker.starts]) == (record, [0.5])


async def test_formats_and_choices_are_sent_from_a_table(tmp_path):
    (tmp_path / "input").write_text('prompt;min_p;guided_regex;extra_body\na;0,050;[12];{"n": 2}\n')
    async with gateway(thinker := Echo()) as apis:
        assert await batch_here(tmp_path, apis) == 0
    sent = thinker.starts[-1]
    assert (sent.prompt.output_format.regex, sent.sampling.min_p) == ("[12]", 0.05)
    assert [choice["index"] for choice in results_in(tmp_path)[0]["other_choices"]] == [1]


async def test_a_field_that_is_not_sent_is_named(tmp_path, capsys):
    (tmp_path / "input").write_text("id,prompt,source\n1,a,b.wav\n")
    async with gateway(Echo()) as apis:
        assert await batch_here(tmp_path, apis) == 0
    errors = capsys.readouterr().err
    assert "not sent: ['id', 'source']" in errors
    assert f"line 2: warning: {results_in(tmp_path)[0]['warnings'][0]['message']}" in errors


async def test_a_full_disk_ends_the_run_with_a_message_and_loses_no_answer(tmp_path):
    prompts = [f"p{number}" for number in range(12)]
    (tmp_path / "input").write_text("\n".join(prompts))
    async with gateway(Echo()) as apis:
        command = [sys.executable, "-B", "-m", "tutti", *map(str, arguments(tmp_path, apis))]
        # The shell sets the limit, since Python code in a forked child can deadlock on gRPC's locks.
        limited = ["sh", "-c", 'ulimit -f 2 && exec "$@"', "sh", *command]
        result = await asyncio.to_thread(subprocess.run, limited, capture_output=True, text=True)
        assert (result.returncode, "Traceback" in result.stderr) == (1, False)
        assert "Cannot write to" in result.stderr.splitlines()[-1]
        assert await batch_here(tmp_path, apis) == 0
    assert [row["text"] for row in results_in(tmp_path)] == [prompt.upper() for prompt in prompts]


async def test_a_slow_reply_is_waited_for(tmp_path):
    (tmp_path / "input").write_text("a\n")
    async with gateway(Echo(lambda prompt: asyncio.sleep(3))) as apis:
        assert await batch_here(tmp_path, apis, "--patience", 2) == 0


@pytest.mark.slow
async def test_a_frozen_gateway_ends_the_run_and_fails_no_line(tmp_path):
    (tmp_path / "input").write_text("a\n")
    thinker, port = Echo(lambda prompt: for_ever()), unused_port()
    url = f"http://{HOST}:{port}"

    def is_up():
        try:
            return httpx.get(f"{url}/v1/models", trust_env=False).is_success
        except httpx.HTTPError:
            return False

    async with gateway(thinker) as apis:
        with Process(
            "gateway", "--thinker", thinker.address, "--port", port, "--grpc-port", unused_port()
        ) as frozen:
            while not await asyncio.to_thread(is_up):
                assert frozen.popen.poll() is None
                await asyncio.sleep(0.2)
            flags = "--url", url, "--patience", 2
            under_way = asyncio.create_task(batch_here(tmp_path, apis, *flags))
            await until(lambda: thinker.starts)
            frozen.popen.send_signal(signal.SIGSTOP)
            try:
                for run in (under_way, batch_here(tmp_path, apis, *flags)):
                    with pytest.raises(SetupError, match="down or frozen"):
                        await run
            finally:
                frozen.popen.send_signal(signal.SIGCONT)
                frozen.popen.kill()
    assert results_in(tmp_path) == []
