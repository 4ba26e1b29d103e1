"""What a talker that runs on the engine says about its model."""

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
from tutti_runtime.engine.request import Inputs, Predictor
from tutti_runtime.layers.decoder import Decoder

POSITIONS = TensorSpec(name=tensors.POSITIONS, dtype=DATA_TYPE_FLOAT32, width=3)
TOKEN_IDS = TensorSpec(name=tensors.TOKEN_IDS, dtype=DATA_TYPE_INT32, width=1)


@dataclass(frozen=True, kw_only=True)
class TalkerSpec:
    name: str
    # The thinker's states first, then POSITIONS and TOKEN_IDS if the model reads them.
    takes: Sequence[TensorSpec]
    gives: TensorSpec
    frame_seconds: float
    sampling: Sampling
    # The ids that the head scores, and how many of them a vocoder can read.
    vocabulary_size: int
    codebook_size: int
    end_ids: Collection[int]
    # How many of a frame's codes come from the head. A predictor adds the others.
    lanes: int = 1
    # The id that the model knows each voice by, the default first.
    voices: Mapping[str, int] = field(default_factory=dict)
    # The tokens whose embeddings the thinker sends ahead of its prompt.
    lead_token_ids: Sequence[int] = ()
    # The lead tokens that follow the text: one once, the other for ever. Without them the thinker must go
    # on sending rows, and is given credit for that.
    text_ending: tuple[int, int] | None = None
    # The ids beside the reply's first row, if the model waits for that row before its first choice.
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


Net = TypeVar("Net", bound=TalkerNetwork)


def states_spec(name: str, width: int, backend: Backend) -> TensorSpec:
    return TensorSpec(name=name, dtype=tensors.wire_type(backend.dtype_name), width=width)


def default_first(voices: Mapping[str, int], default: str) -> dict[str, int]:
    return dict(sorted(voices.items(), key=lambda voice: voice[0].casefold() != default))


def guarded_head(weight: Tensor, allowed: Collection[int], backend: Backend) -> Op:
    """Logits in which only `allowed` can win. One sum bans the rest, at no cost to the sampler."""
    bans = torch.full((len(weight),), -math.inf)
    bans[list(allowed)] = 0
    linear, bans = backend.linear(weight), backend.place(bans)
    return lambda hidden: linear(hidden) + bans
