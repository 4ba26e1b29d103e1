"""Whether one stage can read the output of another."""

from tutti.tensors import is_float
from tutti.v1.stage_pb2 import StageInfo
from tutti.v1.tensor_pb2 import TensorSpec


def incompatibility(sender: StageInfo, receiver: StageInfo) -> str:
    """Why `receiver` cannot follow `sender`, or "" if it can."""
    if sender.unloaded:  # It knows its tensors only later, and then checks each request's itself.
        return ""
    given = [_described(spec) for spec in sender.gives]
    for wanted in map(_described, receiver.takes):
        if wanted not in given:
            offer = ", ".join(given) or "only text"
            return f"the {receiver.role} takes {wanted}, but the {sender.role} gives {offer}"
    missing = [voice for voice in sender.voices if voice not in receiver.voices]
    if receiver.voices and missing:
        return f"the {sender.role} has the voice {missing[0]}, which the {receiver.role} lacks"
    return ""


def can_replace(old: StageInfo, new: StageInfo) -> bool:
    """Whether a call that was made for `old` means the same to `new`. Their devices may differ."""
    return old.model == new.model and (old.unloaded or new.unloaded or _signature(old) == _signature(new))


def is_alike(one: StageInfo, other: StageInfo) -> bool:
    """Whether two stages run the same text-to-speech model, whichever models they were started for."""
    return one.tts_model == other.tts_model != "" and _signature(one) == _signature(other)


def _signature(info: StageInfo) -> list[object]:
    tensors = [list(map(_described, specs)) for specs in (info.takes, info.gives)]
    return [tensors, set(info.voices), list(info.lead_token_ids)]


def _described(spec: TensorSpec) -> str:
    """What must match on both sides. The receiver casts between float types, and between integer types."""
    return f"{spec.name} ({'float' if is_float(spec.dtype) else 'integer'}, width {spec.width})"
