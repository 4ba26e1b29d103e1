"""Sizes from a config, against the tensors of transformers' and diffusers' own models."""

import json
import math
import re
from collections import Counter

import pytest

from tests.support.plans import (
    AWQ,
    LARGE,
    MAX_PIXELS,
    MOE,
    SMALL,
    card,
    lines,
    planned,
    published_config,
    sized,
)
from tutti.errors import SetupError
from tutti.memory.card import GIB, Card
from tutti.memory.sizing import size_stage
from tutti.settings import StageSettings
from tutti.stage_plan import PlacedStage

# The vocoder applies these once, on the host.
ON_THE_HOST = re.compile(r"attn_norm\.linear|norm_out\.linear|time_embed|spk_encoder")


def gibibytes(stages, on=None):
    return [stage.weight_bytes("0", on or card(80)) / GIB for stage in stages if stage.footprint][:3]


@pytest.mark.slow
@pytest.mark.parametrize("name", [SMALL, LARGE, MOE, "Qwen2.5-VL-7B-Instruct"])
def test_each_stages_weights_are_those_of_transformers(published, name):
    from tutti_runtime.families.qwen_omni.tiny import stage_of, weight_shapes

    expected = Counter()
    for key, shape in weight_shapes(published_config(name)).items():
        expected[stage_of(key)] += 0 if ON_THE_HOST.search(key) else math.prod(shape)
    footprints = {x.role: x.footprint for x in sized(published(name), image_model="none") if x.footprint}
    found = {role: x.weights + x.block_weights for role, x in footprints.items()}
    assert found == pytest.approx(dict(expected), rel=0.01)


@pytest.mark.slow
def test_qwen_images_weights_are_those_of_diffusers(tmp_path):
    import diffusers
    import torch
    import transformers

    text = published_config("Qwen2.5-VL-7B-Instruct")
    with torch.device("meta"):
        denoiser, vae = diffusers.QwenImageTransformer2DModel(), diffusers.AutoencoderKLQwenImage()
        encoder = transformers.Qwen2_5_VLTextModel(
            transformers.Qwen2_5_VLConfig.from_dict(text).get_text_config()
        )
    (tmp_path / "model_index.json").write_text('{"_class_name": "QwenImagePipeline"}')
    for part, config in {"transformer": denoiser.config, "vae": vae.config, "text_encoder": text}.items():
        (tmp_path / part).mkdir()
        (tmp_path / part / "config.json").write_text(json.dumps(dict(config)))
    expected = sum(x.numel() for part in (denoiser, encoder, vae.decoder) for x in part.parameters())
    (stage,) = sized(str(tmp_path))
    assert stage.footprint.weights == pytest.approx(expected, rel=0.01)
    assert stage.weight_bytes("0", Card(GIB, "float16")) == 4 * stage.footprint.weights
    assert planned(48, str(tmp_path))[0].shortfall
    assert not planned(48, str(tmp_path), image_offload="encoder")[0].shortfall


@pytest.mark.parametrize(
    ("name", "weights", "pictures"),
    [(SMALL, [8.76, 0.72, 1.13], 2.84), (LARGE, [16.64, 2.52, 1.13], 2.84), (MOE, [59.08, 6.19, 0.8], 2.46)],
)
def test_the_published_sizes(published, name, weights, pictures):
    assert gibibytes(sized(published(name))) == pytest.approx(weights, rel=0.02)
    (plan,) = planned(140, published(name), max_input_pixels=MAX_PIXELS)
    assert lines(plan)["thinker"].pictures / GIB == pytest.approx(pictures, rel=0.02)


def test_quantization_shrinks_only_a_decoders_blocks(published):
    # 6.5 billion weights of the thinker are in its blocks, and 1.3 billion of the talker.
    assert gibibytes(sized(published(LARGE, quantization_config=AWQ))) == pytest.approx(
        [7.8, 2.52, 1.13], rel=0.01
    )
    rounded = sized(published(LARGE), compute={"quantization": "int4"})
    assert gibibytes(rounded) == pytest.approx([7.9, 0.76, 1.13], rel=0.02)
    assert gibibytes(sized(published(LARGE), compute={"dtype": "float32"}))[0] == pytest.approx(
        33.3, rel=0.01
    )


def test_a_format_that_only_vllm_reads_is_refused_without_it(published):
    model = published(LARGE, quantization_config={"quant_method": "quark"})
    assert gibibytes(sized(model, compute={"engine": "vllm"}))[0] == pytest.approx(7.9, rel=0.02)
    with pytest.raises(SetupError, match="cannot run"):
        sized(model)


def test_the_index_tells_whether_a_talker_is_quantized(published, tmp_path):
    model = published(MOE, quantization_config={"quant_method": "fp8", "weight_block_size": [128, 128]})
    index = {"weight_map": {"talker.model.layers.0.self_attn.q_proj.weight_scale_inv": "a"}}
    assert gibibytes(sized(model))[:2] == pytest.approx([31.2, 6.19], rel=0.01)
    (tmp_path / model / "model.safetensors.index.json").write_text(json.dumps(index))
    assert gibibytes(sized(model))[1] == pytest.approx(3.25, rel=0.01)
    assert gibibytes(sized(model), Card(GIB, widens_fp8=True))[0] == pytest.approx(59.08, rel=0.01)


def test_whisper_counts_in_a_thinker_without_an_audio_encoder(published, tmp_path):
    sizes = {"d_model": 1280, "encoder_ffn_dim": 5120, "decoder_ffn_dim": 5120, "encoder_layers": 32}
    sizes |= {"decoder_layers": 32, "vocab_size": 51866, "max_source_positions": 1500}
    (tmp_path / "config.json").write_text(json.dumps(sizes | {"model_type": "whisper"}))

    def weights(name, asr):
        stage = PlacedStage("thinker", StageSettings(model=published(name), asr_model=asr))
        return size_stage(stage).footprint.weights

    vl = "Qwen2.5-VL-7B-Instruct"
    assert weights(vl, str(tmp_path)) - weights(vl, "none") == pytest.approx(1.55e9, rel=0.04)
    assert weights(LARGE, str(tmp_path)) == weights(LARGE, "none")


def test_a_config_that_cannot_be_sized_is_left_to_the_loader(published, caplog):
    (plan,) = planned(80, published(SMALL, talker_config={}))
    assert not plan.shortfall and "the talker of" in caplog.text
