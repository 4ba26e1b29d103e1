"""A stage takes its line of the memory plan, alone or under `tutti serve`."""

import logging
from dataclasses import replace

import pytest
import torch

from tests.support.fake_accelerator import Card
from tests.support.golden import MINIMIND
from tests.support.mirror import MODEL, mirror_of
from tests.support.plans import (
    AWQ,
    LARGE,
    MOE,
    SMALL,
    card,
    lines,
    planned,
    published_config,
    published_files,
    save_published,
)
from tests.support.processes import HOST, run_tutti
from tests.support.simulator import simulated
from tutti.errors import SetupError
from tutti.memory import host_memory
from tutti.rpc import free_port
from tutti.settings import ComputeSettings, ModelSettings, StageSettings
from tutti.stage_plan import plan_stages
from tutti_runtime.backends import Backend
from tutti_runtime.stage.memory import fit_to_device

ROLES = ("thinker", "talker", "code2wav")
AUTO = ("auto",)


class Gpu(Card):
    flag_name = "cuda"

    def auto_dtype(self):
        return torch.bfloat16


def start(role, settings, size, kind=Gpu):
    """The settings that the back end ends up with."""
    backend = kind(card(size).total_bytes, **vars(settings))
    lowered = fit_to_device(role, settings, backend)
    assert replace(lowered, gpu_memory_utilization=None) == replace(
        backend.settings, gpu_memory_utilization=None
    )
    return backend.settings


def alone(role, model, size, **settings):
    return start(role, StageSettings(model=str(model), **settings), size)


def limits(settings):
    return settings.gpu_memory_utilization, settings.max_num_seqs, settings.max_input_pixels


@pytest.mark.parametrize("share", [None, 0.97])
def test_stages_that_start_alone_make_the_plan_of_serve(tmp_path, share):
    model, compute = save_published(tmp_path, LARGE), ComputeSettings(gpu_memory_utilization=share)
    served = plan_stages(ModelSettings(model=model), compute, {})
    named = {"shares_card_with": AUTO, "gpu_memory_utilization": share}
    found = [limits(alone(role, model, 24, **named)) for role in ROLES]
    assert found == [limits(start(role, served[role], 24)) for role in ROLES]
    assert 0.7 < found[0][0] < 0.76 and 0.1 < found[1][0] < 0.14 and found[2][1] <= 2


def test_a_lowered_picture_size_is_logged(tmp_path, caplog):
    model = save_published(tmp_path, LARGE)
    assert alone("thinker", model, 24, shares_card_with=ROLES).max_input_pixels == 802_816
    assert "--max-input-pixels 802816" in caplog.text


@pytest.mark.parametrize(("name", "size"), [(LARGE, 26), (MOE, 80)])
@pytest.mark.parametrize("role", ROLES)
def test_without_flags_a_stage_that_starts_alone_has_the_whole_card(tmp_path, role, name, size):
    share, *lowered = limits(alone(role, save_published(tmp_path, name), size))
    assert lowered == [None, None] and (share or 0.9) == pytest.approx(0.9)


@pytest.mark.parametrize("named", [(), AUTO, ROLES, ("none",)])
def test_a_stage_says_when_it_only_assumes_that_it_shares_its_card(tmp_path, caplog, named):
    alone("thinker", save_published(tmp_path, LARGE), 24, shares_card_with=named)
    assert ("other stages (talker, code2wav)" in caplog.text) == (named == AUTO)


def test_a_length_that_the_model_lacks_is_refused_and_yarn_extends_it(tmp_path):
    with pytest.raises(SetupError, match="the model reads 32768"):
        alone("thinker", save_published(tmp_path, LARGE), 80, max_model_len=65536)
    own = published_config(LARGE)["thinker_config"]
    text = own["text_config"] | {"rope_parameters": {"rope_type": "yarn", "factor": 4}}
    model = save_published(tmp_path, LARGE, thinker_config=own | {"text_config": text})
    longest = {"max_model_len": 131072, "text_only": True}
    assert alone("thinker", model, 48, **longest).gpu_memory_utilization
    with pytest.raises(SetupError, match="does not fit"):
        alone("thinker", model, 24, **longest)


def test_vllm_decides_what_fits_with_arguments_of_its_own(tmp_path, caplog):
    offloaded = {"engine": "vllm", "engine_args": '{"cpu_offload_gb": 8}', "text_only": True}
    assert alone("thinker", save_published(tmp_path, LARGE), 16, **offloaded).gpu_memory_utilization is None
    assert "does not fit" in caplog.text


@pytest.mark.parametrize(
    ("name", "size", "compute"),
    [
        (LARGE, 48, {}),
        (MOE, 48, {"device": "cuda:0,cuda:1", "tensor_parallel_size": 2}),
        (LARGE, 16, {"device": "cuda:0,cuda:1", "tensor_parallel_size": 2}),
        (MOE, 80, {"tensor_parallel_size": 2}),
    ],
)
def test_vllm_gets_what_the_plan_has_for_it_on_the_tightest_card(tmp_path, name, size, compute):
    model, compute = save_published(tmp_path, name), compute | {"engine": "vllm"}
    served = plan_stages(ModelSettings(model=model), ComputeSettings(**compute), {})
    given = start("thinker", served["thinker"], size).gpu_memory_utilization * card(size).total_bytes
    own = [lines(plan)["thinker"] for plan in planned(size, model, compute=compute)]
    text = published_config(name)["thinker_config"]["text_config"]
    decoder = 2 * (own[0].stage.footprint.block_weights + 2 * text["vocab_size"] * text["hidden_size"])
    encoders = own[0].stage.host_weight_bytes - decoder
    needed = decoder / len(own) + min(line.working + line.cache for line in own)
    assert given - encoders == pytest.approx(needed, rel=1e-3)


def test_ranks_that_do_not_divide_the_heads_are_refused_before_the_download(tmp_path):
    with pytest.raises(SetupError, match=r"attention heads.*Choose from: 1, 2, 4\."):
        alone("thinker", save_published(tmp_path, LARGE), 80, engine="vllm", tensor_parallel_size=8)


def test_a_stage_with_a_card_or_a_share_of_its_own_takes_it(tmp_path):
    model = save_published(tmp_path, SMALL)
    assert alone("talker", model, 24, shares_card_with=("none",)).gpu_memory_utilization == pytest.approx(0.9)
    assert alone("talker", model, 24, gpu_memory_utilization=0.3).gpu_memory_utilization == 0.3
    late = {"background": True, "shares_card_with": ROLES, "gpu_memory_utilization": 0.8}
    assert alone("thinker", model, 24, **late).gpu_memory_utilization is None
    beside = {"image_model": "none", "shares_card_with": AUTO}
    assert alone("talker", MINIMIND, 24, **beside).gpu_memory_utilization == 0.135


def test_stages_that_cannot_share_a_card_are_taken_to_be_apart_unless_they_are_named(tmp_path, caplog):
    model = save_published(tmp_path, MOE)
    assert alone("thinker", model, 64.0001, shares_card_with=AUTO).gpu_memory_utilization > 0.95
    assert "must run elsewhere" in caplog.text
    assert 0.4 < alone("talker", model, 24, shares_card_with=AUTO).gpu_memory_utilization < 0.8
    with pytest.raises(SetupError, match=r"(?s)--text-only.*--shares-card-with none"):
        alone("thinker", model, 64.0001, shares_card_with=ROLES)
    with pytest.raises(SetupError, match="--text-only"):
        alone("thinker", model, 64.0001, shares_card_with=AUTO, gpu_memory_utilization=0.99)


def test_under_serve_every_stage_of_a_full_card_refuses(tmp_path):
    served = plan_stages(ModelSettings(model=save_published(tmp_path, LARGE)), ComputeSettings(), {})
    for role in ROLES:
        with pytest.raises(SetupError, match="does not fit on cuda:0"):
            start(role, served[role], 16)


def test_a_cache_size_by_hand_turns_the_refusal_into_a_warning(tmp_path, caplog):
    alone("thinker", save_published(tmp_path, LARGE), 16, kv_cache_memory_bytes=1 << 20)
    assert "does not fit" in caplog.text


def test_an_edition_that_the_device_cannot_run_is_refused_in_the_stage_that_has_it(tmp_path):
    class Choosy(Gpu):
        @classmethod
        def quantization_refusal(cls, quantization, settings):
            return f"No {quantization.format} here."

    settings = StageSettings(model=save_published(tmp_path, LARGE, quantization_config=AWQ))
    with pytest.raises(SetupError, match="No awq here"):
        start("thinker", settings, 80, Choosy)
    assert start("talker", settings, 80, Choosy).gpu_memory_utilization


@pytest.mark.parametrize(("quantization", "warns"), [("int4", False), ("none", True)])
def test_a_cpu_refuses_no_size(tmp_path, monkeypatch, caplog, quantization, warns):
    monkeypatch.setattr(host_memory, "total_bytes", lambda: 22 << 30)
    settings = StageSettings(model=save_published(tmp_path, MOE), quantization=quantization)
    with caplog.at_level(logging.WARNING):
        assert fit_to_device("thinker", settings, Backend("cpu", settings)) == settings
    assert ("--quantization int4" in caplog.text) == warns


@pytest.mark.slow
@pytest.mark.parametrize(
    ("changes", "words"),
    [({}, "does not fit on ascend910:0"), ({"quantization_config": {"quant_method": "hqq"}}, "cannot run")],
)
def test_serve_refuses_before_any_weight_is_asked_for(tmp_path, changes, words):
    with mirror_of(published_files(LARGE, **changes) | {"model.safetensors": b"weights"}, tmp_path) as hub:
        environment = hub.variables | simulated("910", bytes=16 << 30)
        ended = run_tutti("serve", MODEL, "--port", free_port(HOST), "--image-model", "none", env=environment)
    assert ended.returncode and words in ended.stderr and "Traceback" not in ended.stderr
    assert not [path for path in hub.paths if path.endswith(".safetensors")]
