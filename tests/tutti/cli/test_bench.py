import asyncio
import json

import pytest

from tests.gateway.scripted import ACCEPTED, Stage, chain, for_ever, gateway, think
from tests.support.processes import run_tutti
from tutti.errors import TuttiError


async def bench(apis, *flags):
    return await asyncio.to_thread(run_tutti, "bench", "--url", f"{apis.http.base_url}/v1", *flags)


@pytest.mark.parametrize("load", [("--concurrency", 4), ("--rate", 500)])
async def test_requests_overlap_and_are_reported(tmp_path, load):
    four = asyncio.Barrier(4)

    async def in_fours(requests, write):
        if len(stages[0].starts) > 1:  # The first warms up.
            await four.wait()
        await think(requests, write)

    stages = chain(in_fours)
    async with gateway(*stages) as apis:
        result = await bench(apis, *load, "--requests", 8, "--speech", "--json", tmp_path / "figures.json")
    assert result.returncode == 0, result.stderr
    for words in ("p99", "first audio", "real-time factor", "underruns", "8 requests", "0 failed"):
        assert words in result.stdout
    report = json.loads((tmp_path / "figures.json").read_text())
    assert [(x["tokens"], round(x["audio_seconds"], 2)) for x in report["each"]] == [(2, 0.12)] * 8
    assert len({start.prompt.messages[0].parts[0].text for start in stages[0].starts}) == 9


async def test_an_error_inside_a_stream_is_a_failure(tmp_path):
    async def fail_late(requests, write):
        if thinker.starts[-1].prompt.messages[0].parts[0].text != "bad":
            return await think(requests, write)
        await write(ACCEPTED["thinker"])
        raise TuttiError("Out of memory.")

    (tmp_path / "prompts").write_text("good\nbad\n")
    thinker = Stage("thinker", fail_late)
    async with gateway(thinker) as apis:
        result = await bench(apis, "--prompts", tmp_path / "prompts", "--requests", 5, "--json", "-")
    report = json.loads(result.stdout)
    assert (result.returncode, report["requests"], report["failed"]) == (1, 5, 2)
    assert "Out of memory." in next(iter(report["errors"]))


async def test_a_server_that_stops_sending_ends_the_run():
    async with gateway(Stage("thinker", lambda requests, write: for_ever())) as apis:
        result = await bench(apis, "--timeout", 1)
    assert (result.returncode, "raise --timeout" in result.stderr) == (1, True)


async def test_a_lines_own_length_and_format_give_true_figures(tmp_path):
    row = {"prompt": "Hi", "sampling_params_list": [{"max_tokens": 5}], "audio": {"format": "mp3"}}
    (tmp_path / "prompts").write_text(json.dumps(row))
    async with gateway(*(stages := chain())) as apis:
        flags = "--prompts", tmp_path / "prompts", "--speech", "--requests", 1, "--json", "-"
        (only,) = json.loads((await bench(apis, *flags)).stdout)["each"]
    assert (only["error"], only["audio_seconds"]) == (None, pytest.approx(0.125))
    assert stages[0].starts[-1].sampling.max_tokens == 5
