"""Qwen3-Omni's vocoder: a causal transformer, then causal convolutions."""

import math
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.models.qwen3_omni_moe.configuration_qwen3_omni_moe import Qwen3OmniMoeCode2WavConfig

from tutti.catalogue import Model
from tutti.settings import StageSettings
from tutti.v1.stage_pb2 import StageInfo
from tutti.v1.tensor_pb2 import DATA_TYPE_INT32, TensorSpec
from tutti_code2wav.layers.causal_vocoder import (
    CausalVocoder,
    Layer,
    convolution,
    residual_unit,
    stateless,
    transposed_conv,
)
from tutti_code2wav.layers.sliding_window_transformer import SlidingWindowTransformer
from tutti_code2wav.layers.weights import Weights
from tutti_code2wav.streaming.cache import StreamingCache
from tutti_runtime.backends import Backend
from tutti_runtime.checkpoints.reader import Checkpoint
from tutti_runtime.families.qwen_omni.tensor_names import QWEN3_CODES

_SAMPLE_RATE = 24_000
_KERNEL_SIZE = 7
_DILATIONS = (1, 3, 9)


class Qwen3OmniVocoder(CausalVocoder):
    # Codec frames are 80 ms. These grow slowly enough to avoid playback underruns when the talker is about
    # 1.5 times as fast as real time.
    sizes = (1, 1, 2, 2, 4, 4, 8, 8, 16)

    def __init__(self, model: Model, backend: Backend, settings: StageSettings) -> None:
        files = model.files()
        config: Any = Qwen3OmniMoeCode2WavConfig(
            **files.read_json("config.json").get("code2wav_config") or {}
        )
        weights = Weights(Checkpoint(files), backend, "code2wav")
        self.code_count, codebooks = config.codebook_size, config.num_quantizers
        self.frame_samples = math.prod([*config.upsampling_ratios, *config.upsample_rates])
        offsets = backend.place(torch.arange(codebooks) * self.code_count)
        table = weights.take("code_embedding.weight", codebooks * self.code_count, config.hidden_size)
        embed = backend.embedding(table)
        self.assemble(
            backend,
            stateless(lambda codes: embed(codes + offsets).mean(2)),
            SlidingWindowTransformer(config, weights / "pre_transformer"),
            [*_upsampler(config, weights / "upsample"), *_decoder(config, weights / "decoder")],
        )
        weights.checkpoint.finish(lambda name: not name.startswith("code2wav."))
        # It lists no voices, since the voice is in the codes already.
        self.info = StageInfo(
            takes=[TensorSpec(name=QWEN3_CODES, dtype=DATA_TYPE_INT32, width=codebooks)],
            sample_rate=_SAMPLE_RATE,
        )


def _upsampler(config: Any, weights: Weights) -> Iterator[Layer]:
    width = config.hidden_size
    for number, ratio in enumerate(config.upsampling_ratios):
        yield transposed_conv(weights / number / 0, width, width, ratio, taps=1)
        yield _convnext_block(weights / number / 1, width)


def _decoder(config: Any, weights: Weights) -> Iterator[Layer]:
    width, count = config.decoder_dim, len(config.upsample_rates)
    yield convolution(weights / 0, config.hidden_size, width, _KERNEL_SIZE)
    for number, rate in enumerate(config.upsample_rates, 1):
        block = weights / number / "block"
        yield stateless((block / 0).snake(width))
        # Looking ahead is why a reply's audio is 555 samples short of frames × hop.
        yield transposed_conv(block / 1, width, width // 2, rate, taps=2, looks_ahead=True)
        width //= 2
        for index, dilation in enumerate(_DILATIONS, 2):
            yield _residual_unit(block / index, width, dilation)
    yield stateless((weights / (count + 1)).snake(width))
    yield convolution(weights / (count + 2), width, 1, _KERNEL_SIZE)


def _residual_unit(weights: Weights, width: int, dilation: int) -> Layer:
    first, second = (weights / "act1").snake(width), (weights / "act2").snake(width)
    conv = convolution(weights / "conv1", width, width, _KERNEL_SIZE, dilation)
    return residual_unit(first, conv, second, weights / "conv2", width, width)


def _convnext_block(weights: Weights, width: int) -> Layer:
    taps, bias = (weights / "dwconv.conv").pair(width, 1, _KERNEL_SIZE)
    conv = weights.backend.depthwise_conv1d(taps[:, 0], bias)
    scale, shift, gain = (weights.vector(key, width) for key in ("norm.weight", "norm.bias", "gamma"))
    up, down = weights.linear({"pwconv1": 4 * width}, width), weights.linear({"pwconv2": width}, 4 * width)
    gelu = weights.backend.gelu

    def block(x: Tensor, cache: StreamingCache) -> Tensor:
        normed = F.layer_norm(conv(cache.extend(x, _KERNEL_SIZE - 1)), (width,), scale, shift, 1e-6)
        return torch.addcmul(x, down(gelu(up(normed))), gain)

    return block
