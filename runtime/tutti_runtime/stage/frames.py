"""Converts the wire's `Frame` messages to and from torch tensors, and checks the incoming ones."""

from collections.abc import AsyncIterator, Iterable, Sequence
from dataclasses import dataclass

import torch

from tutti import tensors
from tutti.activities import Activity
from tutti.errors import InvalidRequestError
from tutti.pieces import join_frames
from tutti.v1.tensor_pb2 import DATA_TYPE_BFLOAT16, DATA_TYPE_INT16, Frame, Tensor, TensorSpec
from tutti_runtime.stage.clock import spending


def to_wire(tensor: torch.Tensor) -> Tensor:
    tensor = tensor.detach().cpu()
    if tensor.dtype != torch.bfloat16:
        return tensors.encode(tensor.numpy())
    # torch gives numpy no bfloat16, so its bits pass as integers.
    wire = to_wire(tensor.view(torch.int16))
    wire.dtype = DATA_TYPE_BFLOAT16
    return wire


def from_wire(tensor: Tensor) -> torch.Tensor:
    if tensor.dtype == DATA_TYPE_BFLOAT16:
        bits = Tensor(dtype=DATA_TYPE_INT16, shape=tensor.shape, data=tensor.data)
        return from_wire(bits).view(torch.bfloat16)
    return torch.from_numpy(tensors.decode(tensor).copy())


@dataclass(frozen=True)
class Rows:
    """The part of a frame that the receiver did not have yet, as host tensors in the sender's dtype."""

    tensors: dict[str, torch.Tensor]
    text: str
    prompt_rows: int
    ends_segment: bool
    voice: str = ""


class RowReader:
    """Checks each frame of one stream against the stage's input specs, and drops repeated positions."""

    def __init__(self, takes: Iterable[TensorSpec]) -> None:
        self._takes = list(takes)
        self._position = 0

    def read(self, frame: Frame) -> Rows | None:
        known = self._position - frame.position
        if known < 0:
            raise InvalidRequestError(
                f"A frame starts at row {frame.position}, but the next row is {self._position}. "
                "Send frames in order, from position 0."
            )
        found = {spec.name: _checked(frame, spec) for spec in self._takes}
        lengths = {len(tensor) for tensor in found.values()} or {len(frame.text)}
        if len(lengths) > 1:
            raise InvalidRequestError("The tensors of one frame must have the same number of rows.")
        count = lengths.pop()
        if known and known >= count:
            return None
        self._position = frame.position + count
        fresh = {name: tensor[known:] for name, tensor in found.items()}
        text = frame.text if found else frame.text[known:]
        return Rows(fresh, text, frame.prompt_rows, frame.ends_segment, frame.voice)


async def read_rows(frames: AsyncIterator[Frame], takes: Sequence[TensorSpec]) -> AsyncIterator[Rows]:
    reader, joined = RowReader(takes), join_frames(frames)
    while True:
        with spending(Activity.INPUT_WAIT):
            frame = await anext(joined, None)
        if frame is None:
            return
        if (rows := reader.read(frame)) is not None:
            yield rows


def _checked(frame: Frame, spec: TensorSpec) -> torch.Tensor:
    kind = "floating-point" if tensors.is_float(spec.dtype) else "integer"
    wanted = f"This stage takes a {kind} tensor {spec.name!r} of shape [rows, {spec.width}]"
    if spec.name not in frame.tensors:
        raise InvalidRequestError(f"{wanted}, but a frame has only {sorted(frame.tensors)}.")
    tensor = from_wire(frame.tensors[spec.name])
    if tensor.shape[1:] != (spec.width,) or tensor.is_floating_point() != tensors.is_float(spec.dtype):
        raise InvalidRequestError(f"{wanted}, but a frame has {tensor.dtype} {list(tensor.shape)}.")
    if not tensor.isfinite().all():
        raise InvalidRequestError(f"The tensor {spec.name!r} holds NaN or infinity. Check the stage before.")
    return tensor
