"""The interface of an autoregressive talker's model, and helpers for building one."""

import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

import torch
from torch import Tensor

from tutti import tensors
from tutti.catalogue import Model
from tutti.v1.stage_pb2 import Sampling
from tutti.v1.tensor_pb2 import DATA_TYPE_FLOAT32, DATA_TYPE_INT32, TensorSpec
from tutti_runtime.backends.base import Backend, Op
from tutti_runtime.checkpoints.quantized.weights import Weight
from tutti_runtime.engine.request import Inputs, Predictor
from tutti_runtime.layers.decoder import Decoder
from tutti_runtime.layers.linear import linear

POSITIONS = TensorSpec(name=tensors.POSITIONS, dtype=DATA_TYPE_FLOAT32, width=3)
TOKEN_IDS = TensorSpec(name=tensors.TOKEN_IDS, dtype=DATA_TYPE_INT32, width=1)


@dataclass(frozen=True, kw_only=True)
class TalkerSpec:
    name: str
    # The thinker's states first, then POSITIONS and TOKEN_IDS if the model reads them.
    takes: Sequence[TensorSpec]
    gives: TensorSpec
    frame_seconds: float  # Of one codec frame.
    sampling: Sampling
    # How many ids the head scores, and how many of those are codes that a vocoder can decode.
    vocabulary_size: int
    codebook_size: int
    end_ids: Collection[int]
    # How many codebooks the head samples. A code predictor adds the others.
    lanes: int = 1
    # The model's id for each voice. The default voice comes first.
    voices: Mapping[str, int] = field(default_factory=dict)
    # The tokens whose embeddings the thinker sends ahead of its prompt.
    lead_token_ids: Sequence[int] = ()
    # The end token and the padding token that follow the text, both lead tokens. Without them the thinker
    # must keep sending rows after its text, and is given credit for that.
    text_ending: tuple[int, int] | None = None
    # The ids paired with the reply's first row, if the model needs that row before it first samples.
    start_ids: tuple[int, ...] | None = None
    # The tokens of a short prompt that the model accepts.
    warm_up_prompt: Sequence[int] = (0, 0)


class TalkerNetwork(ABC):
    """An engine's `Model`. Its inputs are "rows", from the thinker, and "ids", its own."""

    profile: TalkerSpec
    decoder: Decoder
    predictor: Predictor | None = None

    @abstractmethod
    def __init__(self, model: Model, backend: Backend) -> None: ...

    @abstractmethod
    def embed(self, inputs: Inputs) -> Tensor: ...

    @abstractmethod
    def head(self, hidden: Tensor) -> Tensor: ...

    def kept_rows(self, kept: Tensor, inputs: Inputs) -> Tensor:
        return kept


Net = TypeVar("Net", bound=TalkerNetwork)


def states_spec(name: str, width: int, backend: Backend) -> TensorSpec:
    return TensorSpec(name=name, dtype=tensors.wire_type(backend.dtype_name), width=width)


def default_first(voices: Mapping[str, int], default: str) -> dict[str, int]:
    return dict(sorted(voices.items(), key=lambda voice: voice[0].casefold() != default))


def guarded_head(weight: Weight, allowed: Collection[int], backend: Backend) -> Op:
    """An output head whose logits are -inf outside `allowed`. One addition does it, not the sampler."""
    mask = torch.full((len(weight),), -math.inf)
    mask[list(allowed)] = 0
    head, mask = linear(backend, weight), backend.place(mask)
    return lambda hidden: head(hidden) + mask
