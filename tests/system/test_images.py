"""Pictures through every API."""

import base64
import io
import json
import logging
import os
import shutil
import sys

import grpc
import httpx
import openai
import psutil
import pytest
from PIL import Image

from tests.support.pipelines import assert_same_picture, expected_pixels, tiny_lcm, tiny_qwen_image
from tests.support.processes import ServerProcess, StageProcess, run_tutti
from tutti.cli import main
from tutti.settings import DEFAULT_IMAGE_MODEL, DEFAULT_VISION_MODEL
from tutti.v1.gateway_pb2 import GatewayServiceDrawRequest
from tutti.v1.gateway_pb2_grpc import GatewayServiceStub

PROMPT = "a cup of coffee, 咖啡"
SMALL = {"prompt": PROMPT, "size": "64x48", "num_inference_steps": 3}
GUIDED = {"negative_prompt": " ", "seed": 42, "num_inference_steps": 3}


@pytest.fixture(scope="module")
def server():
    with ServerProcess("serve", tiny_qwen_image(), "--threads", 1) as server:
        yield server.ready()


def expected(seed=42, **changes):
    options = {"prompt": PROMPT, "negative_prompt": " ", "width": 64, "height": 48} | changes
    return expected_pixels(tiny_qwen_image(), seed, 3, **options)


def opened(text):
    return Image.open(io.BytesIO(base64.b64decode(text.rpartition(",")[2])))


def post(server, route="images/generations", **body):
    return httpx.post(f"{server.url}/v1/{route}", json=body, timeout=300)


def draw(channel, **start):
    return GatewayServiceStub(channel).Draw(GatewayServiceDrawRequest(start=start), timeout=300)


def test_the_sdk_gets_the_pixels_of_diffusers_with_a_seed_for_each_picture(server):
    answer = server.client().images.generate(
        prompt=PROMPT, n=2, size="64x48", model="dall-e-3", extra_body=GUIDED
    )
    assert (answer.size, answer.output_format) == ("64x48", "png")
    for seed, item in zip((42, 43), answer.data, strict=True):
        image = opened(item.b64_json)
        assert_same_picture(image, expected(seed))
        assert (image.text["prompt"], image.text["seed"], item.seed) == (PROMPT, str(seed), seed)
    metrics = httpx.get(f"{server.url}/metrics").text
    for name in ("queue", "step", "latency"):
        assert f'tutti_stage_{name}_seconds_count{{stage="diffusion"}}' in metrics


def test_a_seed_that_was_picked_draws_the_picture_again(server):
    first, second = (post(server, **SMALL).json()["data"][0] for _ in range(2))
    assert first["seed"] != second["seed"]
    assert post(server, **SMALL, seed=first["seed"]).json()["data"] == [first]


@pytest.mark.parametrize("kind", ["jpeg", "webp"])
def test_formats(server, kind):
    options = SMALL | GUIDED | {"output_format": kind, "response_format": "url"}
    low, high = (post(server, **options, output_compression=n).json()["data"][0]["url"] for n in (5, 100))
    assert high.startswith(f"data:image/{kind};base64,")
    assert (opened(high).format, opened(high).size) == (kind.upper(), (64, 48))
    assert len(low) < len(high)


def test_the_sdk_reads_a_stream(server):
    (event,) = server.client().images.generate(prompt=PROMPT, size="64x48", stream=True, extra_body=GUIDED)
    assert event.type == "image_generation.completed"
    assert_same_picture(opened(event.b64_json), expected())


def test_through_chat(server):
    extra = GUIDED | {"height": 48, "width": 64, "cfg_scale": 2, "num_outputs_per_prompt": 2}
    body = {
        "messages": [{"role": "user", "content": [{"type": "text", "text": PROMPT}]}],
        "extra_body": extra,
    }
    parts = post(server, "chat/completions", **body).json()["choices"][0]["message"]["content"]
    assert_same_picture(opened(parts[1]["image_url"]["url"]), expected(43, true_cfg_scale=2))
    chunk, end = post(server, "chat/completions", **body, stream=True).text.split("data: ")[1:]
    assert (json.loads(chunk)["choices"][0]["delta"]["content"], end) == (parts, "[DONE]\n\n")


def test_grpc_reports_each_step(server):
    with grpc.insecure_channel(server.grpc_address) as channel:
        *steps, picture, done = draw(
            channel, prompt=PROMPT, negative_prompt=" ", width=64, height=48, steps=3, seed=42
        )
    assert [(event.progress.step, event.progress.steps) for event in steps] == [(n, 3) for n in range(4)]
    assert_same_picture(Image.open(io.BytesIO(picture.picture.data)), expected())
    assert done.done.tokens == 3


def test_a_short_job_passes_a_long_one_which_stops_when_it_is_cancelled(server):
    before = server.loads()["diffusion"].steps
    with grpc.insecure_channel(server.grpc_address) as channel:
        long = draw(channel, prompt="slow", width=512, height=512, steps=200, count=10)
        next(event for event in long if event.progress.step)
        assert post(server, **SMALL).is_success
        long.cancel()
    server.wait_until_idle()
    assert server.loads()["diffusion"].steps - before < 200


@pytest.mark.parametrize(
    ("change", "param", "words"),
    [
        ({"size": "65x48"}, "size", "a multiple of 16, from 16 to 4096"),
        ({"size": "0x0"}, "size", "from 16 to 4096"),
        ({"size": "4096x2048"}, "size", "the limit is 4194304"),
        ({"size": "large"}, "size", "WIDTHxHEIGHT"),
        ({"width": 32}, "size", "differs"),
        ({"num_inference_steps": 1}, "num_inference_steps", "from 2 to 200"),
        ({"num_inference_steps": 0}, "num_inference_steps", "from 2 to 200"),
        ({"n": 0}, "n", "from 1 to 10"),
        ({"n": 11}, "n", "from 1 to 10"),
        ({"true_cfg_scale": -1}, "true_cfg_scale", "from 0 to 20"),
        ({"prompt": " "}, "prompt", "is empty"),
        ({"prompt": "x" * 32_001}, "prompt", "32000"),
        ({"output_format": "gif"}, "output_format", "png, jpeg, webp"),
        ({"background": "transparent"}, "background", "not supported"),
        ({"stream": True, "size": "8x8"}, "size", "from 16"),
    ],
)
def test_a_bad_request_gets_the_allowed_range(server, change, param, words):
    response = post(server, **SMALL | change)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)
    assert words in response.json()["error"]["message"]


def test_what_has_no_effect_is_named(server):
    idle = {"style": "vivid", "guidance_scale": 3, "negative_prompt": "rain"}
    warnings = post(server, **SMALL, **idle, true_cfg_scale=1).json()["warnings"]
    assert [warning["message"].split()[0] for warning in warnings] == list(idle)


def test_a_server_that_only_draws(server):
    assert server.health().json()["outputs"] == ["image"]
    assert [model.id for model in server.client().models.list()] == [str(tiny_qwen_image())]
    assert post(server, **SMALL, model="other").status_code == 404
    assert "only draws" in post(server, "audio/speech", input="Hello.").json()["error"]["message"]


@pytest.mark.parametrize("joint", ["-", "_"])
def test_the_command(server, tmp_path, capsys, monkeypatch, joint):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setattr(logging.root, "handlers", [])  # The command adds one that must not outlive capsys.
    flags = {"cfg scale": 4.0, "num images per prompt": 2, "num inference steps": 3}
    flags |= {"prompt": PROMPT, "seed": 42, "width": 64, "height": 48, "url": server.url}
    words = [f"--{name.replace(' ', joint)}={value}" for name, value in flags.items()]
    assert main(["image", *words, "--output", str(tmp_path / "new" / "cup.png")]) == 0
    out, err = capsys.readouterr()
    assert out.split() == [str(tmp_path / "new" / f"cup_{n}.png") for n in range(2)]
    assert "] 6/6" in err and "warning" not in err
    assert_same_picture(Image.open(out.split()[1]), expected(43))
    assert main(["image", *words, "--width=7", "--output", str(tmp_path / "cup.png")]) == 1
    assert "a multiple of 16" in capsys.readouterr().err
    assert main(["image", *words, f"--image{joint}offload=all", "--output", str(tmp_path / "cup.png")]) == 1
    assert "are for a new server" in capsys.readouterr().err


@pytest.mark.slow
def test_real_weights_from_the_command_alone(tmp_path):
    words = ["--model", "google/ddpm-cifar10-32", "--seed", 1, "--num_inference_steps", 4, "--device", "cpu"]
    result = run_tutti("image", "anything", *words, "--output", tmp_path / "real.png")
    assert result.returncode == 0, result.stderr
    assert "starting a server" in result.stderr and "prompt has no effect" in result.stderr
    assert_same_picture(Image.open(tmp_path / "real.png"), expected_pixels("google/ddpm-cifar10-32", 1, 4))


@pytest.mark.slow
def test_under_serve_nothing_is_loaded_until_a_picture_is_asked_for(compact):
    compact.wait_until(lambda: compact.stages()["diffusion"].serving)
    listed = [model.id for model in compact.client().models.list()]
    assert listed == ["compact", DEFAULT_IMAGE_MODEL, DEFAULT_VISION_MODEL]
    (stage,) = (x for x in psutil.Process(compact.popen.pid).children() if "diffusion" in x.cmdline())
    assert "--background" in " ".join(stage.cmdline())
    if sys.platform == "linux":
        assert not any("libtorch" in part.path for part in stage.memory_maps())


@pytest.mark.slow
def test_beside_a_thinker_a_missing_model_harms_nothing_and_is_looked_for_again(compact, tmp_path):
    folder, thinker = tmp_path / "later", compact.stages()["thinker"].address
    messages = [{"role": "user", "content": PROMPT}]
    with (
        StageProcess("diffusion", "--image-model", folder, "--background", "--threads", 1) as stage,
        ServerProcess("gateway", "--thinker", thinker, "--diffusion", stage.address) as server,
    ):
        client = server.ready().client()
        server.wait_until(lambda: server.stages()["diffusion"].serving)
        with pytest.raises(openai.InternalServerError, match="Give --image-model") as failure:
            client.images.generate(prompt=PROMPT)
        assert (failure.value.status_code, failure.value.code) == (503, "image_model_unavailable")
        assert server.health().status_code == 200
        assert client.chat.completions.create(model="compact", messages=messages, max_tokens=1).choices

        shutil.copytree(tiny_lcm(), folder)
        for asking in (
            {"modalities": ["image"]},
            {"extra_body": {"modalities": ["image"]}},
            {"model": str(folder)},
        ):
            answer = post(server, "chat/completions", messages=messages, seed=5, **asking).json()
            (part,) = answer["choices"][0]["message"]["content"]
            assert_same_picture(
                opened(part["image_url"]["url"]), expected_pixels(tiny_lcm(), 5, 4, prompt=PROMPT)
            )
        if sys.platform == "linux":
            threads = psutil.Process(stage.popen.pid).threads()
            assert max(os.getpriority(os.PRIO_PROCESS, thread.id) for thread in threads) >= 15
