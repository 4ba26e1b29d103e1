"""Whichever real stage is slowed, the reply, `--timings` and the metrics name that one."""

import base64
import contextlib

import httpx
import pytest

from tests.gateway.scripted import read_metrics
from tests.support import slowed
from tests.support.processes import ServerProcess, StageProcess
from tutti.activities import Activity
from tutti.cli.timings import timings_table

pytestmark = pytest.mark.slow

ROLES = ("thinker", "talker", "code2wav")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("delays")
    with contextlib.ExitStack() as stack:
        stages = [stack.enter_context(StageProcess(x, program=(*slowed.PROGRAM, folder))) for x in ROLES]
        flags = [f"--{role}={stage.ready().address}" for role, stage in zip(ROLES, stages, strict=True)]
        yield stack.enter_context(ServerProcess("gateway", *flags)).ready(), folder


def ask_aloud(url, seed):
    """Each seed gives another recording, so that no cache has its transcript."""
    question = {"input": "What is the capital of France?", "response_format": "wav", "seed": seed}
    sound = base64.b64encode(httpx.post(f"{url}/v1/audio/speech", json=question, timeout=240).content)
    part = {"type": "input_audio", "input_audio": {"data": sound.decode(), "format": "wav"}}
    body = {"messages": [{"role": "user", "content": [part]}], "modalities": ["text", "audio"]}
    body |= {"audio": {"format": "pcm16"}, "max_tokens": 4, "temperature": 0, "include_timings": True}
    return lambda: httpx.post(f"{url}/v1/chat/completions", json=body, timeout=240).json()["timings"]


@pytest.mark.parametrize(("seed", "part"), list(enumerate(("hearing", *ROLES), 1)))
def test_the_slowed_part_is_named(server, seed, part):
    gateway, folder = server
    delay = ask_aloud(gateway.url, -seed % 100)()["total_seconds"]  # So that a busy machine cannot decide.
    ask = ask_aloud(gateway.url, seed)
    before = read_metrics(httpx.get(f"{gateway.url}/metrics").text)
    (folder / part).write_text(str(2 * delay))
    try:
        timings = ask()
    finally:
        (folder / part).unlink()
    after = read_metrics(httpx.get(f"{gateway.url}/metrics").text)

    assert timings["bottleneck"] == part, timings_table(timings)
    assert f"\nbottleneck: {part}\n" in timings_table(timings)
    assert after["tutti_bottlenecks_total", part] - before["tutti_bottlenecks_total", part] == 1
    for stage in timings["stages"]:
        assert sum(stage[activity.field] for activity in Activity) == pytest.approx(stage["total_seconds"])
        for activity in Activity:
            series = "tutti_stage_time_seconds_total", activity, stage["role"]
            assert after[series] - before[series] == pytest.approx(stage[activity.field], abs=1e-6)
        # The delay is the slowed part's work, and no other stage's.
        assert (stage["work_seconds"] >= 2 * delay) == (stage["role"] == part), timings_table(timings)
