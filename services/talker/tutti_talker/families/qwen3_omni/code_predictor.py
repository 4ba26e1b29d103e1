"""Qwen3-Omni's code predictor: a small decoder that predicts a codec frame's other codes from its first."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from tutti_runtime.backends.base import Backend, Layout, Plan, integers
from tutti_runtime.backends.decoder_ops import PredictorParts
from tutti_runtime.backends.graphs import map_tensors
from tutti_runtime.checkpoints.reader import Checkpoint
from tutti_runtime.engine.core import max_sequences
from tutti_runtime.engine.device_sampler import sample_on_device
from tutti_runtime.engine.model_runner import pad_rows
from tutti_runtime.engine.sample_spec import RaceNoise, SampleSpec
from tutti_runtime.layers.config import DecoderConfig
from tutti_runtime.layers.decoder import CachedDecoder, Decoder
from tutti_runtime.layers.linear import fused_linear
from tutti_runtime.layers.rotary import Rotary

_NAME = "talker.code_predictor"
# The authors hard-code these. A request's sampling only decides whether the predictor is greedy.
_TOP_K, _TOP_P = 50, 0.8


class CodeEmbedding:
    """The embedding tables of all codebooks (code groups), as one. The ids -1 and -2 embed as zeros."""

    def __init__(self, talker: dict[str, Any], checkpoint: Checkpoint, backend: Backend) -> None:
        hidden, size = talker["text_config"]["hidden_size"], talker["code_predictor_config"]["vocab_size"]
        vocabulary = talker["text_config"]["vocab_size"]
        tables = [checkpoint.take("talker.model.codec_embedding.weight", vocabulary, hidden)]
        for codebook in range(talker["num_code_groups"] - 1):
            tables.append(checkpoint.take(f"{_NAME}.model.codec_embedding.{codebook}.weight", size, hidden))
        tables = [F.pad(table, (0, 0, 2, 0)) for table in tables]
        starts = torch.tensor([2, *map(len, tables[:-1])]).cumsum(0)
        self.weight = torch.cat(tables)
        self._table = backend.embedding(self.weight)
        self.starts: list[int] = starts.tolist()
        self._placed_starts = backend.place(starts)

    def of_codebook(self, codebook: int, codes: Tensor) -> Tensor:
        return self._table(codes + self.starts[codebook])

    def of_frames(self, codes: Tensor) -> Tensor:
        return self._table(codes + self._placed_starts).sum(dim=1)


class CodePredictor:
    """One function on the device predicts all codebooks for a whole batch, so it can be one graph.

    Each codec frame starts from an empty KV cache, so each slot of the batch owns a fixed set of blocks.
    """

    def __init__(
        self, talker: dict[str, Any], embedding: CodeEmbedding, checkpoint: Checkpoint, backend: Backend
    ) -> None:
        config = DecoderConfig.read(talker["code_predictor_config"], qk_norm=True)
        self._embedding, self._backend = embedding, backend
        self._codebook_size: int = talker["code_predictor_config"]["vocab_size"]
        decoder = Decoder(config, checkpoint, f"{_NAME}.model", backend)
        self._heads = [
            fused_linear(checkpoint, backend, {f"{_NAME}.lm_head.{i}": self._codebook_size}, config.hidden)
            for i in range(talker["num_code_groups"] - 1)
        ]
        self._blocks_per_request = -(-talker["num_code_groups"] // backend.block_size)
        max_rows = backend.bucket(max_sequences(backend))
        self._decoder = CachedDecoder(decoder, max_rows * self._blocks_per_request)
        self._fused = backend.fuse_predictor(self._parts(decoder, max_rows))
        # For each batch size: the positions and the plan of every pass.
        self._passes: dict[int, list[tuple[Tensor, Plan]]] = {}
        self._noise = RaceNoise(self._codebook_size, len(self._heads))
        self._run = backend.capture(self.forward)

    def _parts(self, decoder: Decoder, max_rows: int) -> PredictorParts:
        config, backend, embedding = decoder.config, self._backend, self._embedding
        blocks = [block.parts() for shard in decoder.stretches for block in shard.blocks]
        positions = backend.place(torch.arange(len(self._heads) + 1))
        angles = Rotary(config.head_dim, config.rope, backend)(positions)
        return PredictorParts(
            blocks, decoder.norm, angles, self._heads, embedding.weight, embedding.starts, _TOP_K, max_rows
        )

    def __call__(self, hidden: Tensor, first: list[int], draws: list[SampleSpec]) -> list[list[int]]:
        padding = self._backend.bucket(len(first)) - len(first)
        inputs = integers(first + [0] * padding), self.inputs([*draws, *[None] * padding])
        codes = self._run(pad_rows(hidden, padding), *map_tensors(self._backend.upload, inputs))
        return codes.tolist()[: len(first)]

    def inputs(self, draws: Sequence[SampleSpec | None]) -> tuple[Tensor, Tensor]:
        """Each row's top-p and noise."""
        if (size := len(draws)) not in self._passes:
            # The first pass reads two rows: the talker's state and the first code.
            positions = [[0, 1], *([i] for i in range(2, len(self._heads) + 1))]
            self._passes[size] = [self._plan(size, each) for each in positions]
        top_p = torch.tensor([[_TOP_P if draw and not draw.greedy else 0.0] for draw in draws])
        return top_p, torch.from_numpy(np.array([self._noise.of(draw) for draw in draws]))

    def prepare_next(self, draws: Sequence[SampleSpec | None]) -> None:
        self._noise.make_ahead(draws)

    def _plan(self, size: int, positions: list[int]) -> tuple[Tensor, Plan]:
        """Every row is planned as a sequence with one new row, so that all take the batched decode path."""
        each, backend = self._blocks_per_request, self._backend
        rows = [(request * each, position) for position in positions for request in range(size)]
        layout = Layout(
            new=[1] * len(rows),
            total=[position + 1 for _, position in rows],
            tables=[list(range(block, block + each)) for block, _ in rows],
            slots=[block * backend.block_size + position for block, position in rows],
        )
        return backend.place(torch.tensor(positions).repeat_interleave(size)), backend.plan(layout)

    def forward(self, hidden: Tensor, first: Tensor, inputs: tuple[Tensor, Tensor]) -> Tensor:
        if self._fused:
            return self._fused(hidden, first, *inputs)
        (top_p, noise), code, size, codes = inputs, first, len(first), []
        for codebook, (positions, plan) in enumerate(self._passes[size]):
            x = self._embedding.of_codebook(codebook, code)
            x, _ = self._decoder(x if codebook else torch.cat((hidden, x)), positions, [plan])
            code = sample_on_device(self._heads[codebook](x[-size:]), _TOP_K, top_p, noise[:, codebook])
            codes.append(code)
        return torch.stack(codes, dim=1)
