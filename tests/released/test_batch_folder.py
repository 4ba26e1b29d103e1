"""An output folder that a release wrote is resumed, and nothing in it is answered or written anew."""

import asyncio
import shutil

import pytest

from tests.gateway import scripted
from tests.released.record import DATA
from tests.support.processes import run_tutti


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(DATA / "batch_v1", tmp_path / "batch")


def contents(folder):
    return {file.name: file.read_bytes() for file in (folder / "output").iterdir()}


async def resume(folder):
    """How many requests reached the thinker."""
    stages = [scripted.Stage(role, model="compact") for role in ("thinker", "talker", "code2wav")]
    async with scripted.gateway(*stages) as gateway:
        places = folder / "input.jsonl", "--output-dir", folder / "output", "--url", gateway.http.base_url
        result = await asyncio.to_thread(run_tutti, "batch", *places, "--max-tokens", 4, "--seed", 1)
    assert result.returncode == 0, result.stderr
    return len(stages[0].starts)


async def test_a_finished_folder_stays_as_it_is(folder):
    before = contents(folder)
    assert await resume(folder) == 0
    assert contents(folder) == before


async def test_only_a_new_line_is_answered(folder):
    before = contents(folder)
    with (folder / "input.jsonl").open("a") as file:
        file.write('{"prompt": "One more."}\n')
    assert await resume(folder) == 1
    after = contents(folder)
    assert after.pop("results.jsonl").startswith(before.pop("results.jsonl"))
    assert after.pop("00004.txt") == b"Hello there."
    assert after.pop("00004.wav").startswith(b"RIFF")
    assert after == before
