"""Stages that fetch and load their model at first use, from a mirror that the test holds back."""

import asyncio
import sys

import psutil
import pytest

from tests.gateway.scripted import QUESTION, events, gateway
from tests.support.mirror import MODEL, files_in, mirror_of
from tests.support.pipelines import tiny_lcm
from tests.support.processes import Process, StageProcess
from tests.support.qwen import tiny
from tutti.v1.gateway_pb2 import ChatRequest

SHORT = {**QUESTION, "max_tokens": 3, "ignore_eos": True}
FLAGS = ("--background", "--threads", 1)


def weight_bytes(files):
    return sum(len(data) for name, data in files.items() if name.endswith(".safetensors"))


async def loading_in_health(apis):
    (stage,) = (await apis.health_is(200))["stages"]
    return stage["load"].get("loading")


async def test_a_thinker_is_fetched_by_its_first_requests_which_see_the_progress(tmp_path):
    files = files_in(tiny("qwen2_5_vl"))
    largest = max(len(data) for name, data in files.items() if name.endswith(".safetensors"))
    with (
        mirror_of(files, tmp_path) as mirror,
        StageProcess(
            "thinker", "--model", MODEL, "--asr-model", "none", *FLAGS, env=mirror.variables
        ) as stage,
    ):
        async with gateway(thinker=(stage.ready().address,)) as apis:
            assert (await loading_in_health(apis))["state"] == "waiting"
            assert not mirror.paths
            if sys.platform == "linux":
                assert not any("libtorch" in x.path for x in psutil.Process(stage.popen.pid).memory_maps())

            mirror.status = 401
            failed = await apis.chat(SHORT)
            assert (failed.status_code, failed.json()["error"]["code"]) == (503, "model_unavailable")
            assert "HF_TOKEN" in failed.text
            assert (await loading_in_health(apis))["state"] == "failed"

            mirror.status = None
            mirror.sends_weights.clear()
            async with apis.stream({**SHORT, "include_progress": True}) as leaving:
                async for chunk in events(leaving):
                    if chunk.get("loading", {}).get("total_bytes") == largest:
                        break
            assert chunk["loading"] == {
                "model": MODEL, "state": "downloading", "downloaded_bytes": 0, "total_bytes": largest
            }  # fmt: skip
            assert (await loading_in_health(apis))["total_bytes"] == str(largest)

            plain = asyncio.create_task(apis.chat({**SHORT, "stream": True}))
            start = {"prompt": {"token_ids": [40]}, "sampling": {"max_tokens": 1}, "include_progress": True}
            call = apis.grpc.Chat([ChatRequest(start=start)])
            assert (await call.read()).loading.total_bytes == largest
            with Process("ask", "Hi", "--max-tokens", 3, "--url", apis.gateway.settings.url) as ask:
                await asyncio.to_thread(ask.wait_until, lambda: f"Downloading {MODEL}" in ask.log)
                mirror.sends_weights.set()
                assert await asyncio.to_thread(ask.popen.wait) == 0

            while (event := await call.read()).HasField("loading"):
                pass
            assert event.HasField("accepted")
            assert "[DONE]" in (await plain).text and "loading" not in (await plain).text
            assert await loading_in_health(apis) is None
            assert stage.describe().info.family == "qwen2_5_vl"
            assert stage.log.count(f"loading {MODEL}") == 2
        if sys.platform == "linux":
            threads = psutil.Process(stage.popen.pid).threads()
            assert {psutil.Process(x.id).nice() for x in threads} == {psutil.Process().nice()}


@pytest.mark.slow
async def test_the_first_picture_sees_the_download_of_all_components(tmp_path):
    files, body = files_in(tiny_lcm()), {"prompt": "a cup", "stream": True, "include_progress": True}
    with (
        mirror_of(files, tmp_path) as mirror,
        StageProcess("diffusion", "--image-model", MODEL, *FLAGS, env=mirror.variables) as stage,
    ):
        mirror.sends_weights.clear()
        async with (
            gateway(diffusion=(stage.ready().address,)) as apis,
            apis.http.stream("POST", "/v1/images/generations", json=body) as response,
        ):
            kinds = []
            async for line in response.aiter_lines():
                kinds += line.split(".")[1:] if line.startswith("event: ") else []
                if f'"total_bytes":{weight_bytes(files)}' in line:
                    mirror.sends_weights.set()
    assert list(dict.fromkeys(kinds)) == ["loading", "progress", "completed"]
