"""Whole Qwen omni checkpoints in their published layouts, with random weights of true size."""

import functools
import math
import re
import zlib
from dataclasses import dataclass

import torch
import transformers
from safetensors.torch import save_file

from tests.support.qwen_sizes import PUBLISHED
from tutti_runtime.families.qwen_omni import tiny
from tutti_runtime.families.qwen_omni.tiny_configs import merged, model_config
from tutti_runtime.tiny.quantized import LAYOUTS, THINKER

_SHARD_BYTES = 2 << 30
# Every matrix is cut from this many normal values. The number is prime, so no two rows of a table are equal.
_NOISE_VALUES = 16_777_259
_W4A16, _GROUP = LAYOUTS["w4a16"], 32
# Of the normal values, in a level of 4 bits.
_STEP = 0.375
# Blocks add little to their input. Otherwise all tokens' states would converge, and choose the same experts.
_BLOCK_OUTPUT, _BLOCK_GAIN = re.compile(r"\.(o_proj|down_proj|out_proj|fc2)\.weight"), 0.1
_BYTES = {"int4": 0.5 + 2 / _GROUP, "int8": 1, "none": 2}
_DIT_EVALUATIONS = 36
# The layers that `--quantization int4` rounds to 4 bits.
_ROUNDED = r"model\.layers\..*[^v]_proj"


@dataclass(frozen=True)
class Edition:
    name: str
    # `--quantization` for the thinker and the talker, unless the benchmark is given another.
    quantization: str
    # A pattern for the layers that are stored in compressed-tensors' W4A16.
    in_4_bits: str | None = None
    stages: tuple[str, ...] = ("thinker", "talker", "code2wav")


EDITIONS = {
    "3B": Edition("Qwen2.5-Omni-3B", "int8"),
    "7B": Edition("Qwen2.5-Omni-7B", "int8"),
    "30B": Edition("Qwen3-Omni-30B-A3B-Instruct", "int4", in_4_bits=THINKER),
}


def speech_edition(quantization):
    """Qwen3-Omni without its thinker. What int4 would round is stored rounded, which saves a minute."""
    rounded = rf"talker\..*{_ROUNDED}" if quantization == "int4" else None
    return Edition(EDITIONS["30B"].name, quantization, rounded, ("talker", "code2wav"))


class RandomModel:
    def __init__(self, edition, layers=None, is_tiny=False):
        """`layers` cuts the thinker's and the talker's decoders."""
        self.edition, (self.kind, sizes) = edition, PUBLISHED[edition.name]
        self._overrides = {} if is_tiny else sizes
        if layers:
            self._overrides = merged(self._overrides, _cut(self.kind, layers))
        self.config = model_config(self.kind, self._overrides)
        shapes = tiny.weight_shapes(self.config)
        self.shapes = {name: shape for name, shape in shapes.items() if tiny.stage_of(name) in edition.stages}

    def save(self, folder):
        described = {"quantization_config": _W4A16.config} if self.edition.in_4_bits else {}
        return tiny.save_checkpoint(
            folder, self.kind, self._overrides | described, torch.bfloat16, self._save_shards
        )

    def stored_bytes(self):
        return sum(map(self._stored_bytes, self.shapes))

    def packed_bytes(self, quantization):
        return sum(self._packed_bytes(name, quantization) for name in self.shapes)

    def step_bytes(self, stage, quantization):
        """The weights that a stage must read for one token, one codec frame or one chunk of audio."""
        names = (name for name in self.shapes if tiny.stage_of(name) == stage)
        return sum(self._packed_bytes(name, quantization) * self._reads_in_a_step(name) for name in names)

    def multiply_adds(self):
        """Of Qwen3-Omni's vocoder, for one codec frame: each weight, once for each position that it reads.

        Activations, norms and attention are not counted.
        """
        config = transformers.AutoConfig.for_model(**self.config).code2wav_config
        rates, total = [*config.upsampling_ratios, *config.upsample_rates], 0
        for name, shape in self.shapes.items():
            if name.startswith("code2wav.") and len(shape) > 1 and "embed" not in name:
                upsamplings = _upsamplings_before(name, len(config.upsampling_ratios))
                total += math.prod(shape) * math.prod(rates[:upsamplings])
        return total

    def _reads_in_a_step(self, name):
        if re.search(r"visual|audio_tower|embed|hidden_projection|_norm\.linear|norm_out", name):
            return 0
        if ".experts." in name:
            text = self.config[f"{tiny.stage_of(name)}_config"]["text_config"]
            return text["num_experts_per_tok"] / text["num_experts"]
        if "code_predictor.model.layers" in name:
            return self.config["talker_config"]["num_code_groups"] - 1
        return _DIT_EVALUATIONS if "dit_model" in name else 1

    def _is_stored_in_4_bits(self, name):
        is_whole_groups = len(self.shapes[name]) == 2 and self.shapes[name][1] % _GROUP == 0
        layers = self.edition.in_4_bits
        return layers and is_whole_groups and re.fullmatch(rf"{layers}\.weight", name)

    def _stored_bytes(self, name):
        each = _BYTES["int4"] if self._is_stored_in_4_bits(name) else 4 if "token2wav." in name else 2
        return each * math.prod(self.shapes[name])

    def _packed_bytes(self, name, quantization):
        if self._is_stored_in_4_bits(name):
            quantization = "int4"
        elif tiny.stage_of(name) == "code2wav" or "embed" in name:
            quantization = "none"
        elif quantization == "int4" and not re.search(rf"{_ROUNDED}\.weight", name):
            quantization = "int8"
        return _BYTES[quantization] * math.prod(self.shapes[name])

    def _save_shards(self, folder, shapes, dtype):
        shards, total = {}, 0
        for name in sorted(self.shapes, key=tiny.stage_of):
            shards.setdefault(total // _SHARD_BYTES, []).append(name)
            total += self._stored_bytes(name)
        weight_map = {}
        for number, names in enumerate(shards.values(), 1):
            shard = f"model-{number:05}-of-{len(shards):05}.safetensors"
            weight_map |= dict.fromkeys(self._save_shard(folder / shard, names, dtype), shard)
        return {"metadata": {"total_size": int(total)}, "weight_map": weight_map}

    def _save_shard(self, path, names, dtype):
        tensors = {}
        for name in names:
            shape = self.shapes[name]
            if self._is_stored_in_4_bits(name):
                tensors |= _in_4_bits(name, *shape)
            elif len(shape) == 2:
                tensors[name] = _stretch(_noise(), name, *shape).mul_(_deviation(name, shape[1]))
            else:
                tensors[name] = tiny.random_weight(name, shape).to(dtype)
            if name.startswith("token2wav."):
                tensors[name] = tensors[name].float()
        save_file(tensors, path, {"format": "pt"})
        return list(tensors)


def _upsamplings_before(name, in_upsampler):
    """A block begins with a transposed convolution, whose weights are each used once for an input."""
    if found := re.match(r"code2wav\.upsample\.(\d+)\.(\d+)", name):
        return int(found[1]) + int(found[2])
    if found := re.match(r"code2wav\.decoder\.(\d+)\.(block\.1\.)?", name):
        return in_upsampler + int(found[1]) - bool(found[2])
    return 0


def _cut(kind, layers):
    depth = {"num_hidden_layers": layers}
    talker = depth if kind == "qwen2_5_omni" else {"text_config": depth, "accept_hidden_layer": layers}
    return {"thinker_config": {"text_config": depth}, "talker_config": talker}


@functools.cache
def _noise():
    return torch.randn(_NOISE_VALUES, generator=torch.Generator().manual_seed(0)).bfloat16()


@functools.cache
def _words():
    """The noise in 4 bits, eight values to a word."""
    levels = (_noise()[: _NOISE_VALUES // 8 * 8] / _STEP).round().clamp(-7, 7).add(8).to(torch.uint8)
    return (levels[0::2] | levels[1::2] << 4).view(torch.int32)


def _stretch(values, name, *shape):
    """A copy of `values`, from a place that depends on the name, and around again if they run out."""
    start, count = zlib.crc32(name.encode()) % len(values), math.prod(shape)
    first = values[start : start + count]
    whole, rest = divmod(count - len(first), len(values))
    return torch.cat([first, *[values] * whole, values[:rest]]).view(shape)


def _deviation(name, inputs):
    if re.search(r"embed_tokens|codec_embed|code_embedding", name):
        return 1
    return (_BLOCK_GAIN if _BLOCK_OUTPUT.search(name) else 1) / inputs**0.5


def _in_4_bits(name, outputs, inputs):
    spread = 1 + _stretch(_noise(), name, outputs, inputs // _GROUP) / 8
    return {
        f"{name}_packed": _stretch(_words(), name, outputs, inputs // 8),
        f"{name}_scale": spread * (_STEP * _deviation(name, inputs)),
        f"{name}_shape": torch.tensor([outputs, inputs]),
    }
