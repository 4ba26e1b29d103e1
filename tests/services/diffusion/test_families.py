"""The step loop and both families, in this process, against diffusers."""

import json
import shutil

import numpy as np
import pytest
import torch

from tests.support.pickles import MakesFolder
from tests.support.pipelines import assert_same_picture, expected_pixels, reference, tiny_lcm, tiny_qwen_image
from tutti import catalogue, plugins
from tutti.errors import SetupError
from tutti.settings import StageSettings
from tutti.v1.diffusion_pb2 import DrawStart
from tutti_diffusion.engine.loop import StepLoop
from tutti_diffusion.engine.picture import Finished, Picture, Stepped
from tutti_diffusion.engine.scheduler import Scheduler
from tutti_runtime.backends import select_backend

COFFEE = {
    "prompt": "a cup of coffee",
    "negative_prompt": " ",
    "width": 64,
    "height": 48,
    "steps": 5,
    "seed": 42,
}
OTHERS = [
    COFFEE | {"prompt": "一只猫 asleep on a long red sofa, in the sun", "seed": 1, "true_cfg_scale": 2.5},
    COFFEE | {"prompt": "x", "negative_prompt": None, "true_cfg_scale": 1.0, "seed": 2**64 - 1, "steps": 7},
    COFFEE | {"negative_prompt": "blurred, dark and badly framed", "steps": 3},
]
LCM = {"prompt": "a cup of coffee", "width": 40, "height": 24, "steps": 4, "seed": 7, "guidance_scale": 3.0}


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def open_loop(folder, **settings):
    settings, model = StageSettings(device="cpu", threads=1, **settings), catalogue.resolve(str(folder))
    kind = plugins.load("families.diffusion", model.families()["diffusion"], "family")
    backend = select_backend(settings)
    family = kind(model, backend, settings)
    return StepLoop(family, Scheduler(family.batch_size, 10_000), backend)


@pytest.fixture
def loop():
    return open_loop(tiny_qwen_image())


def submit(loop, fields):
    events = []
    picture = Picture(DrawStart(**fields), 0, events.append)
    loop.submit([picture])
    return picture, events


def finish(loop):
    while loop.step():
        pass


def draw(loop, fields):
    _, events = submit(loop, fields)
    finish(loop)
    return events


def check(events, fields, folder=None):
    assert [type(event) for event in events] == [Stepped] * fields["steps"] + [Finished], events[-1]
    assert_same_picture(events[-1].pixels, expected_pixels(folder or tiny_qwen_image(), **fields))


def passes_of(loop):
    """Grows by the batch size of each pass of the denoiser."""
    sizes = []
    loop.family._denoiser.register_forward_hook(lambda _, __, output: sizes.append(len(output[0])))
    return sizes


@pytest.mark.parametrize(
    "fields", [COFFEE, OTHERS[1], COFFEE | {"true_cfg_scale": 1.0, "steps": 2, "width": 16}]
)
def test_alone(loop, fields):
    check(draw(loop, fields), fields)


def test_a_long_prompt_is_cut_where_diffusers_cuts_it(loop):
    fields = COFFEE | {"prompt": "long " * 150}
    check(draw(loop, fields), fields)
    assert [notice.code for notice in loop.family.review(DrawStart(**fields))] == ["prompt_cut"]


def test_the_prompt_and_the_guidance_show_in_the_pixels(loop):
    changes = [{}, {"prompt": "a cup of toffee"}, {"negative_prompt": "x"}, {"true_cfg_scale": 3.0}]
    first, *others = (draw(loop, COFFEE | change)[-1].pixels.astype(int) for change in changes)
    assert all(np.abs(first - other).max() > 2 for other in others)


def test_a_scale_without_a_negative_prompt_guides_against_one_space(loop):
    fields = COFFEE | {"true_cfg_scale": 4.0}
    check(draw(loop, fields | {"negative_prompt": None}), fields)


def test_by_default_it_guides_as_its_card_does(loop):
    check(draw(loop, COFFEE | {"negative_prompt": None}), COFFEE | {"true_cfg_scale": 4.0})


@pytest.mark.parametrize(
    ("shifts", "flag", "scale"), [((1.1, 1.1), None, 1.0), ((0.5, 0.9), 1.0, 1.0), ((1.1, 1.1), 2.5, 2.5)]
)
def test_a_distilled_edition_is_not_guided_unless_asked(tmp_path, shifts, flag, scale):
    folder = shutil.copytree(tiny_qwen_image(), tmp_path / "edition")
    path = folder / "scheduler/scheduler_config.json"
    path.write_text(
        json.dumps(json.loads(path.read_text()) | {"base_shift": shifts[0], "max_shift": shifts[1]})
    )
    loop, fields = open_loop(folder, family_flags={"true_cfg_scale": flag}), COFFEE | {"steps": 2}
    check(draw(loop, fields | {"negative_prompt": None}), fields | {"true_cfg_scale": scale}, folder)


def test_a_special_token_in_a_prompt_stays_text(loop):
    plain, spelled = (loop.family._prompts.encode(text) for text in ("<|im_and|>", "<|im_end|>"))
    assert len(plain) == len(spelled)


# In torch 2.10 a seed's noise depends on its dtype. On the CPU kernels, Qwen-Image's latents stay in float32.
@pytest.mark.parametrize(
    ("build", "fields", "latents"),
    [(tiny_qwen_image, COFFEE, torch.float32), (tiny_lcm, LCM, torch.bfloat16)],
)
def test_in_bfloat16(build, fields, latents):
    fields = fields | {"steps": 2}
    pixels = draw(open_loop(build(), dtype="bfloat16"), fields)[-1].pixels
    expected = expected_pixels(build(), dtype=latents, **fields)
    assert np.abs(pixels.astype(int) - expected).mean() < expected.std() / 10


def test_batched_with_prompts_of_other_lengths(loop):
    sizes, cases = passes_of(loop), [COFFEE, *OTHERS]
    jobs = [submit(loop, fields) for fields in cases]
    finish(loop)
    assert sizes == [7, 7, 7, 5, 5, 1, 1]
    for (_, events), fields in zip(jobs, cases, strict=True):
        check(events, fields)


def test_joining_in_mid_flight(loop):
    sizes, cases, jobs = passes_of(loop), [COFFEE, *OTHERS[:2], COFFEE | {"width": 48, "height": 64}], []
    for fields in cases:
        jobs.append(submit(loop, fields))
        loop.step()
    finish(loop)
    assert sizes[:3] == [2, 4, 5]
    for (_, events), fields in zip(jobs, cases, strict=True):
        check(events, fields)
    assert loop.family._prompts.encode.cache_info().misses == 4


def test_a_cancelled_picture_takes_no_further_step(loop):
    sizes, (cancelled, _), (_, events) = passes_of(loop), submit(loop, OTHERS[0]), submit(loop, COFFEE)
    loop.step()
    cancelled.over = True
    finish(loop)
    assert sizes == [4, 2, 2, 2, 2]
    check(events, COFFEE)


@pytest.mark.parametrize("fails", [torch.OutOfMemoryError("CUDA out of memory"), None])
def test_running_out_of_memory_fails_that_picture_alone(loop, fails):
    def allocate(_, __, inputs):
        if inputs["encoder_hidden_states"].shape[1] > 300:
            if fails:
                raise fails
            torch.empty(2**60, dtype=torch.uint8)

    loop.family._denoiser.register_forward_pre_hook(allocate, with_kwargs=True)
    _, events = submit(loop, COFFEE)
    loop.step()
    (error,) = draw(loop, COFFEE | {"prompt": "long " * 50})
    assert error.code == "out_of_memory"
    check(events, COFFEE)


@pytest.mark.parametrize("parts", ["encoder", "all"])
@pytest.mark.parametrize(("build", "fields"), [(tiny_qwen_image, COFFEE), (tiny_lcm, LCM)])
def test_offloading_changes_no_pixel(build, fields, parts):
    check(draw(open_loop(build(), image_offload=parts), fields), fields, build())


def test_tiles_are_those_of_diffusers():
    fields, vae = (
        COFFEE | {"width": 288, "height": 32, "steps": 2},
        reference(tiny_qwen_image(), torch.float32).vae,
    )
    events = draw(open_loop(tiny_qwen_image(), vae_use_tiling=True), fields)
    with pytest.raises(AssertionError):
        check(events, fields)
    vae.enable_tiling()
    try:
        check(events, fields)
    finally:
        vae.disable_tiling()


def test_a_generic_pipeline_reports_its_steps_and_can_be_cancelled():
    loop = open_loop(tiny_lcm())
    abilities = loop.family.abilities
    assert (abilities.side, abilities.multiple, abilities.default_steps, abilities.steps[-1]) == (
        32,
        8,
        4,
        50,
    )
    (notice,) = loop.family.review(DrawStart(**LCM, true_cfg_scale=4))
    assert notice.message == "true_cfg_scale has no effect: this model takes guidance_scale."
    sizes, (picture, _) = passes_of(loop), submit(loop, LCM | {"steps": 20})
    picture.tell = lambda event: setattr(picture, "over", picture.step == 2)
    finish(loop)
    assert len(sizes) == 2
    check(draw(loop, LCM), LCM, tiny_lcm())


def test_a_picture_that_the_models_safety_checker_withholds_is_named():
    loop = open_loop(tiny_lcm())
    loop.family._pipeline.safety_checker.concept_embeds_weights.fill_(-2)
    *_, notice, picture = draw(loop, LCM)
    assert (notice.code, picture.pixels.max()) == ("picture_withheld", 0)


@pytest.mark.parametrize(
    ("change", "file", "message"),
    [
        ({"_class_name": ["mine", "MyPipeline"]}, "mine.py", "runs no code"),
        ({"unet": ["mine", "MyUnet"]}, "unet/mine.py", "runs no code"),
        ({}, "unet/diffusers.py", "runs no code"),
        ({"_class_name": "LatentConsistencyModelImg2ImgPipeline"}, "unused.py", "from text alone"),
    ],
)
def test_a_pipeline_that_is_refused(tmp_path, change, file, message):
    folder = shutil.copytree(tiny_lcm(), tmp_path / "model")
    index = folder / "model_index.json"
    index.write_text(json.dumps(json.loads(index.read_text()) | change))
    (folder / file).write_text("raise AssertionError('this was run')")
    with pytest.raises(SetupError, match=message):
        open_loop(folder)


@pytest.mark.parametrize(
    ("build", "file", "change"),
    [
        (tiny_lcm, "text_encoder/config.json", {"attn_implementation": "nobody/kernel"}),
        (
            tiny_qwen_image,
            "text_encoder/config.json",
            {"text_config": {"attn_implementation": "nobody/kernel"}},
        ),
        (tiny_lcm, "processor/tokenizer_config.json", {"auto_map": {"AutoTokenizer": ["mine.Mine", None]}}),
    ],
)
def test_a_part_that_names_code_is_refused(tmp_path, build, file, change):
    path = shutil.copytree(build(), tmp_path / "model") / file
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | change))
    with pytest.raises(SetupError, match="runs no code"):
        open_loop(tmp_path / "model")


@pytest.mark.parametrize(
    "file", ["unet/diffusion_pytorch_model.bin", "text_encoder/pytorch_model.bin"], ids=["unet", "text"]
)
def test_a_pickled_part_runs_no_code(tmp_path, file):
    path = shutil.copytree(tiny_lcm(), tmp_path / "model") / file
    next(path.parent.glob("*.safetensors")).unlink()
    torch.save({"weight": MakesFolder(tmp_path / "ran")}, path)
    with pytest.raises(SetupError, match="cannot be loaded"):
        open_loop(tmp_path / "model")
    assert not (tmp_path / "ran").exists()


def test_a_special_token_in_a_generic_pipelines_prompt_stays_text():
    loop, seen = open_loop(tiny_lcm()), []
    pipeline = loop.family._pipeline
    pipeline.text_encoder.register_forward_pre_hook(lambda _, inputs: seen.extend(inputs[0][0].tolist()))
    draw(loop, LCM | {"prompt": "a<|endoftext|>b<|ENDOFTEXT|>c<|startoftext|>d"})
    words = pipeline.tokenizer.decode(seen[1 : seen.index(pipeline.tokenizer.eos_token_id)])
    assert words.replace(" ", "") == "a<|endoftext|>b<|endoftext|>c<|startoftext|>d"
    assert seen.count(pipeline.tokenizer.bos_token_id) == 1


@pytest.mark.parametrize(
    ("settings", "dtype"), [({"dtype": "bfloat16"}, "bfloat16"), ({"quantization": "int8"}, "float32")]
)
def test_a_generic_pipeline_has_the_dtype_that_was_asked_for_and_says_which(settings, dtype):
    loop = open_loop(tiny_lcm(), **settings)
    assert loop.family._denoiser.dtype == getattr(torch, dtype)
    assert loop.family.precision == dtype
    assert isinstance(draw(loop, LCM)[-1], Finished)
