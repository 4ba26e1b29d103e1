"""`tutti doctor MODEL`."""

import json
import re
import subprocess
import sys

import pytest

from tests.support.plans import LARGE, MOE, published_config, save_published
from tutti.cli import main


@pytest.fixture
def doctor(tmp_path, capsys):
    def run(name, *flags):
        status = main(["doctor", save_published(tmp_path, name), *flags])
        return status, "".join(capsys.readouterr())

    return run


def test_a_plan_for_a_card_that_is_elsewhere(doctor):
    status, text = doctor(LARGE, "--card-memory", "24564MiB")
    assert status == 0 and "cuda:0, 24.0 GiB" in text and "--max-input-pixels" in text
    assert re.search(r"thinker +16\.6\d", text) and re.search(r"code2wav +1\.1\d", text)


def test_a_reader_that_closes_the_pipe_ends_it_quietly(tmp_path):
    command = [sys.executable, "-m", "tutti", "doctor", save_published(tmp_path, LARGE)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert b"BrokenPipeError" not in process.stderr.read()
    assert process.returncode == 141


@pytest.mark.parametrize(("size", "engine"), [(16, "native"), (24, "native"), (48, "native"), (48, "vllm")])
def test_what_does_not_fit_fails_with_advice_that_does(doctor, size, engine):
    asked = "--card-memory", f"{size}GB", "--engine", engine
    status, text = doctor(MOE, *asked)
    assert status == 1
    status, text = doctor(MOE, *asked, *re.search(r"such cards: (.*)", text)[1].split())
    assert status == 0 and f"cuda:1, {size}.0 GiB" in text


@pytest.fixture
def qwen_image(tmp_path):
    denoiser = {"num_layers": 60, "num_attention_heads": 24, "attention_head_dim": 128}
    vae = {"base_dim": 96, "dim_mult": [1, 2, 4, 4], "num_res_blocks": 2}
    text = published_config("Qwen2.5-VL-7B-Instruct")
    for part, config in {"transformer": denoiser, "vae": vae, "text_encoder": text}.items():
        (tmp_path / "image" / part).mkdir(parents=True)
        (tmp_path / "image" / part / "config.json").write_text(json.dumps(config))
    (tmp_path / "image" / "model_index.json").write_text('{"_class_name": "QwenImagePipeline"}')
    return str(tmp_path / "image")


def test_advice_for_more_cards_moves_an_image_model_too(doctor, qwen_image):
    _, text = doctor(LARGE, qwen_image, "--card-memory", "64")
    assert re.search(r"--image-offload all, which takes 5\d\.\d GiB of the host's memory", text)
    flags = re.search(r"such cards: (.*)", text)[1].split()
    assert doctor(LARGE, qwen_image, "--card-memory", "64", *flags)[0] == 0


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--tensor-parallel-size 2", "is for vLLM"),
        ("--engine vllm --quantization int4", "int4 is for the native engine"),
        ("--engine vllm --device cuda:0,cuda:1", "Add --tensor-parallel-size 2"),
        ("--engine vllm --tensor-parallel-size 3", "attention heads"),
        ("--device cuda:0,cuda:0", "names a device twice"),
        ("--device cuda:0,cpu", "several of one kind"),
        ("--device cuda:x", "cuda:0"),
        ("--talker-device cuda:0,cuda:1", "talker cannot be split"),
        ("--device torch:cuda", "--device is torch:cuda"),
    ],
)
def test_no_plan_is_shown_for_flags_that_serve_refuses(doctor, flags, words):
    status, text = doctor(LARGE, "--card-memory", "80", *flags.split())
    assert status == 1 and "error" in text and words in text


@pytest.mark.parametrize(("size", "warns"), [("24", True), ("24564MiB", False)])
def test_a_round_size_may_be_the_one_that_a_card_is_sold_as(doctor, size, warns):
    assert ("nvidia-smi" in doctor(LARGE, "--card-memory", size)[1]) == warns


@pytest.mark.parametrize(("flags", "working"), [([], "2.3"), (["--device", "ascend910"], "0.7")])
def test_a_large_gpu_is_planned_with_its_larger_steps(doctor, flags, working):
    assert re.search(rf"thinker( +\S+){{2}} +{working}", doctor(LARGE, "--card-memory", "80", *flags)[1])


def test_a_card_size_with_no_stage_on_a_card(doctor):
    status, text = doctor(LARGE, "--card-memory", "80", "--device", "cpu")
    assert status == 1 and "--device is cpu" in text


def test_a_chips_own_refusal_is_reported(doctor):
    status, text = doctor(LARGE, "--card-memory", "44", "--device", "ascend310p")
    assert status == 1 and "An ascend310p cannot run the thinker" in text


def test_a_plan_for_this_machines_cpu(doctor):
    status, text = doctor(LARGE, "--device", "torch:cpu")
    assert status == 0 and re.search(r"thinker +16\.6 GiB", text)


@pytest.mark.parametrize("size", ["0", "24564", "large"])
def test_a_card_size_that_cannot_be_meant(doctor, capsys, size):
    with pytest.raises(SystemExit):
        doctor(LARGE, "--card-memory", size)
    assert "must be the card's memory in GiB" in capsys.readouterr().err
