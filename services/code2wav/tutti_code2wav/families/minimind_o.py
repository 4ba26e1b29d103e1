"""MiniMind-O's vocoder: the decoder of Mimi, which is a checkpoint of its own."""

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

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
from tutti_runtime.backends.base import Backend, Op
from tutti_runtime.families.minimind_o.mimi import CODE_COUNT, CODEBOOKS, CODES, open_mimi


class MimiVocoder(CausalVocoder):
    # Every chunk reads all the weights, so few are small. Doubling needs a talker twice as fast as speech.
    sizes = (1, 2, 4, 8, 16)
    code_count = CODE_COUNT

    def __init__(self, model: Model, backend: Backend, settings: StageSettings) -> None:
        config, checkpoint = open_mimi(settings)
        quantizer, upsample, transformer, decoder = (
            Weights(checkpoint, backend, name)
            for name in ("quantizer", "upsample", "decoder_transformer", "decoder.layers")
        )
        latents, double = _latents(config, quantizer), _upsampler(upsample, config.hidden_size)
        self.frame_samples = config.frame_size
        self.assemble(
            backend,
            lambda codes, cache: double(latents(codes), cache),
            SlidingWindowTransformer(config, transformer, classic=True),
            _decoder(config, decoder),
        )
        # The rest is the encoder, and codebooks that the talker does not use.
        checkpoint.finish(lambda name: not name.startswith(("upsample", "decoder")))
        self.info = StageInfo(
            takes=[TensorSpec(name=CODES, dtype=DATA_TYPE_INT32, width=CODEBOOKS)],
            sample_rate=config.sampling_rate,
        )


def _latents(config: Any, weights: Weights) -> Op:
    """The semantic and the acoustic codebooks are summed separately, and each sum has its own projection."""
    counts = [config.num_semantic_quantizers, CODEBOOKS - config.num_semantic_quantizers]
    tables, projections = [], []
    for kind, count in zip(("semantic", "acoustic"), counts, strict=True):
        group = weights / f"{kind}_residual_vector_quantizer"
        tables += [_codebook(group / "layers" / n / "codebook", config.codebook_dim) for n in range(count)]
        projections.append(group.take("output_proj.weight", config.hidden_size, config.codebook_dim, 1))
    backend = weights.backend
    embed, project = backend.embedding(torch.cat(tables)), backend.linear(torch.cat(projections, 1)[:, :, 0])
    offsets = backend.place(torch.arange(CODEBOOKS) * CODE_COUNT)

    def latents(codes: Tensor) -> Tensor:
        return project(torch.cat([each.sum(2) for each in embed(codes + offsets).split(counts, 2)], 2))

    return latents


def _codebook(weights: Weights, width: int) -> Tensor:
    """It is stored as training left it: each entry's running sum, and how often it was used."""
    uses = weights.take("cluster_usage", CODE_COUNT).float().clamp(min=1e-5)
    return weights.take("embed_sum", CODE_COUNT, width) / uses[:, None]


def _upsampler(weights: Weights, width: int) -> Layer:
    """Two positions for each codec frame, by a depthwise transposed convolution."""
    taps = weights.take("conv.weight", width, 1, 4)[:, 0].T.contiguous()
    own, before = weights.backend.place(taps).chunk(2)

    def double(x: Tensor, cache: StreamingCache) -> Tensor:
        frames = cache.extend(x, 1)[:, :, None]
        return torch.addcmul(frames[:, 1:] * own, frames[:, :-1], before).flatten(1, 2)

    return double


def _decoder(config: Any, weights: Weights) -> Iterator[Layer]:
    layers = (weights / number for number in itertools.count())

    def activation() -> Layer:
        next(layers)  # It has an index in the checkpoint, but no weights.
        return stateless(weights.backend.elu)

    width = config.num_filters << len(config.upsampling_ratios)
    yield convolution(next(layers), config.hidden_size, width, config.kernel_size)
    for ratio in config.upsampling_ratios:
        yield activation()
        yield transposed_conv(next(layers), width, width // 2, ratio, taps=2)
        width //= 2
        for depth in range(config.num_residual_layers):
            yield _residual_unit(config, next(layers) / "block", width, config.dilation_growth_rate**depth)
    yield activation()
    yield convolution(next(layers), width, 1, config.last_kernel_size)


def _residual_unit(config: Any, weights: Weights, width: int, dilation: int) -> Layer:
    inner = width // config.compress
    conv = convolution(weights / 1, width, inner, config.residual_kernel_size, dilation)
    elu = weights.backend.elu
    return residual_unit(elu, conv, elu, weights / 3, inner, width)
