"""A model's logits and perplexity on the reference manual that comes with Python."""

import pydoc_data.topics

import numpy as np
import torch
import torch.nn.functional as F

from benchmarks.client import tokenizer
from tests.support.engines import LocalThinker
from tutti_runtime.backends.base import Layout
from tutti_runtime.layers.decoder import CachedDecoder


def passages(count, length):
    """Token ids [count, length + 1], spread evenly through the text. SmolLM2's sizes share a tokenizer."""
    ids = torch.tensor(tokenizer().encode(" ".join(pydoc_data.topics.topics.values()), verbose=False))
    starts = np.linspace(0, len(ids) - length - 1, count, dtype=int)
    return torch.stack([ids[start : start + length + 1] for start in starts])


def tutti_logits(model, backend=None, **settings):
    """A function from one passage's ids to their logits."""
    family = LocalThinker(model, backend, **settings).family

    def logits(ids):
        blocks, rows = -(-len(ids) // family.backend.block_size), list(range(len(ids)))
        decoder = CachedDecoder(family.decoder, blocks)
        plans = decoder.plans(Layout([len(ids)], [len(ids)], [list(range(blocks))], rows))
        return family.head(decoder(family.embedding(ids), torch.tensor(rows), plans)[0])[:, 0]

    return logits


@torch.inference_mode()
def perplexity(logits, texts):
    return (
        torch.stack([F.cross_entropy(logits(ids[:-1]).float(), ids[1:]) for ids in texts]).mean().exp().item()
    )
