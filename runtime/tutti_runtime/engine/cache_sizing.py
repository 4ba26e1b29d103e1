"""How large the KV cache can be."""

import functools
import logging

import numpy as np
import torch

from tutti.errors import SetupError
from tutti.v1.stage_pb2 import Sampling
from tutti_runtime.backends.base import Backend, Layout
from tutti_runtime.engine.block_pool import SCRATCH_BLOCK
from tutti_runtime.engine.request import Model
from tutti_runtime.engine.sampler import SampleSpec, sample
from tutti_runtime.layers.decoder import CachedDecoder, Decoder

logger = logging.getLogger(__name__)

# A small batch should still leave room in the cache for prefixes and for requests that wait.
_MIN_SEQUENCES = 64


def size_cache(
    model: Model, backend: Backend, max_sequences: int, max_rows: int, draft_model: Model | None = None
) -> tuple[int, int]:
    """Returns the number of blocks, and the longest allowed sequence, which fits in them when alone."""
    settings, config = backend.settings, model.decoder.config
    length = settings.max_model_len or config.max_positions
    if length > config.max_positions:
        raise SetupError(
            f"--max-model-len is {length}, but the model reads {config.max_positions}. Lower it."
        )
    if not settings.kv_cache_memory_bytes:
        # Twice, because graphs have their own working memory.
        step = functools.partial(_full_step, model, backend, min(max_sequences, max_rows), max_rows, length)
        backend.reserve_for(step, times=2)
    one_sequence = -(-length // backend.block_size)
    wanted = max(max_sequences, _MIN_SEQUENCES) * one_sequence
    decoders = [x.decoder for x in (model, draft_model) if x]
    usable = min(_affordable_blocks(decoders, one_sequence + 1) - 1, wanted)
    room = max(0, usable) * backend.block_size
    if room < length:
        if settings.max_model_len or not room:
            raise SetupError(
                f"The KV cache has room for {room} tokens, too few for one sequence of {length}. "
                "Lower --max-model-len, or raise --gpu-memory-utilization or --kv-cache-memory-bytes."
            )
        logger.warning(
            "the context is cut from %d to %d tokens, which is all that the cache holds", length, room
        )
    return usable + 1, min(length, room)


def _affordable_blocks(decoders: list[Decoder], min_blocks: int) -> int:
    """Each device holds its own layers' part of every block, so the fullest one decides."""
    decoder, counts = decoders[0], []
    for index, shard in enumerate(decoder.stretches):
        backend = shard.backend
        row_values = sum(
            2
            * len(x.stretches[index].blocks)
            * x.config.kv_heads
            * backend.cached_head_dim(x.config.head_dim)
            for x in decoders
        )
        if backend is decoder.backend:
            row_values += decoder.kept_width
        block_bytes = row_values * backend.dtype.itemsize * backend.block_size
        given = backend.settings.kv_cache_memory_bytes
        counts.append(
            (given or backend.cache_budget(decoder.weight_bytes, min_blocks * block_bytes)) // block_bytes
        )
    return min(counts)


def _full_step(model: Model, backend: Backend, sequences: int, rows: int, length: int) -> None:
    """The largest possible step, for memory profiling: in the scratch block, with the costliest sampling."""
    each = min(-(-rows // sequences), length)
    rows = each * sequences
    decoder = CachedDecoder(model.decoder, SCRATCH_BLOCK + 1)
    layout = Layout(
        new=[each] * sequences,
        total=[each] * sequences,
        tables=[[SCRATCH_BLOCK] * -(-each // backend.block_size)] * sequences,
        slots=[row % backend.block_size for row in range(each)] * sequences,
    )
    x, positions = backend.zeros(rows, model.decoder.config.hidden), torch.zeros(rows, dtype=torch.long)
    hidden, _ = decoder(x, backend.upload(positions), decoder.plans(layout))
    logits = model.head(hidden[:sequences]).flatten(0, 1)
    sampling = Sampling(temperature=1, top_k=logits.shape[1] - 1, top_p=1, repetition_penalty=2)
    sample(logits, [SampleSpec(sampling, functools.partial(np.random.default_rng, 0), {0: 1})] * len(logits))
