"""The frames that one reply sends to a talker: its text, or its hidden states."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tutti.pieces import split_frame
from tutti.tensors import POSITIONS, TOKEN_IDS, wire_type
from tutti.v1.tensor_pb2 import DATA_TYPE_FLOAT32, DATA_TYPE_INT32, Frame, TensorSpec
from tutti.v1.thinker_pb2 import FrameRequest, ThinkResponse
from tutti_runtime.engine.request import Inputs
from tutti_runtime.stage.frames import to_wire
from tutti_thinker.family import ThinkerFamily


def offered_tensors(family: ThinkerFamily) -> list[TensorSpec]:
    if family.states_name is None:
        return []
    dtype, width = wire_type(family.backend.dtype_name), family.sizes.hidden
    three_axes = family.timeline and family.timeline.steps_per_second
    positions = [TensorSpec(name=POSITIONS, dtype=DATA_TYPE_FLOAT32, width=3)] if three_axes else []
    ids = TensorSpec(name=TOKEN_IDS, dtype=DATA_TYPE_INT32, width=1)
    return [TensorSpec(name=family.states_name, dtype=dtype, width=width), ids, *positions]


class TalkerFeed:
    def __init__(self, request: FrameRequest, family: ThinkerFamily, prompt_rows: int) -> None:
        self.takes_rows = bool(request.tensors)
        # Rows, or characters, sent so far.
        self.position = 0
        self._request, self._family = request, family
        self._prompt_rows = len(request.lead_token_ids) + prompt_rows

    def text(self, text: str) -> list[ThinkResponse]:
        return self._send(Frame(text=text), len(text)) if text and not self.takes_rows else []

    def rows(self, states: Tensor, inputs: Inputs, spoken: Sequence[bool]) -> list[ThinkResponse]:
        """The frames for a range of computed rows. Only the `spoken` ones are sent."""
        ids = inputs["ids"]
        positions = inputs.get("positions", torch.zeros(len(ids), 3))
        if not all(spoken):
            wanted = torch.tensor(spoken)
            states, ids, positions = states[wanted], ids[wanted], positions[wanted]
        return self._lead() + self._tensors(states, ids, positions)

    def _lead(self) -> list[ThinkResponse]:
        if self.position or not self._request.lead_token_ids:
            return []
        ids = torch.tensor(self._request.lead_token_ids)
        embeddings = self._family.embedding(self._family.backend.place(ids))
        return self._tensors(embeddings, ids, torch.zeros(len(ids), 3))

    def _tensors(self, states: Tensor, ids: Tensor, positions: Tensor) -> list[ThinkResponse]:
        found = {self._family.states_name: states, TOKEN_IDS: ids.int()[:, None], POSITIONS: positions}
        tensors = {name: to_wire(found[name]) for name in self._request.tensors}
        return self._send(Frame(tensors=tensors, prompt_rows=self._prompt_rows), len(ids)) if len(ids) else []

    def _send(self, frame: Frame, rows: int) -> list[ThinkResponse]:
        frame.position = self.position
        self.position += rows
        return [ThinkResponse(frame=piece) for piece in split_frame(frame)]
