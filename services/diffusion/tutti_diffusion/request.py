"""Validates a picture request against the model's capabilities, and fills in its defaults."""

from dataclasses import dataclass

from tutti.errors import InvalidRequestError
from tutti.seeds import new_seed
from tutti.v1.diffusion_pb2 import DrawStart
from tutti.v1.stage_pb2 import DrawLimits

MAX_PICTURES = 10
MAX_SCALE = 20
MAX_PROMPT_CHARACTERS = 32_000
_MAX_SIDE = 4096


@dataclass(frozen=True)
class Capabilities:
    # Both sides of the default picture.
    side: int
    # Sides are multiples of this. None for a model that draws one size only.
    multiple: int | None
    default_steps: int
    steps: range
    takes_prompt: bool = True


def draw_limits(model: Capabilities, max_pixels: int) -> DrawLimits:
    """What `with_defaults` accepts, for a client that offers a choice."""
    return DrawLimits(
        default_side=model.side,
        side_multiple=model.multiple or 0,
        max_side=_MAX_SIDE,
        max_pixels=min(max_pixels, _MAX_SIDE**2),
        default_steps=model.default_steps,
        min_steps=model.steps[0],
        max_steps=model.steps[-1],
    )


def check(start: DrawStart) -> None:
    """The checks that apply to every model, and so need not wait for one to load."""
    if start.HasField("count") and not 1 <= start.count <= MAX_PICTURES:
        raise _invalid("n", f"must be from 1 to {MAX_PICTURES}, but is {start.count}.")
    for name in ("guidance_scale", "true_cfg_scale"):
        if not 0 <= getattr(start, name) <= MAX_SCALE:
            raise _invalid(name, f"must be from 0 to {MAX_SCALE}, but is {getattr(start, name):g}.")
    for name in ("prompt", "negative_prompt"):
        if (length := len(getattr(start, name))) > MAX_PROMPT_CHARACTERS:
            raise _invalid(name, f"has {length} characters, and the limit is {MAX_PROMPT_CHARACTERS}.")


def with_defaults(start: DrawStart, model: Capabilities, max_pixels: int) -> DrawStart:
    """The request with its size, steps, count and seed filled in."""
    request = DrawStart(
        width=model.side, height=model.side, steps=model.default_steps, count=1, seed=new_seed()
    )
    request.MergeFrom(start)
    if model.takes_prompt and not request.prompt.strip():
        raise _invalid("prompt", "is empty. Say what to draw.")
    if request.steps not in model.steps:
        allowed = f"from {model.steps[0]} to {model.steps[-1]}"
        raise _invalid("num_inference_steps", f"must be {allowed} for this model, but is {request.steps}.")
    _check_size(request.width, request.height, model, max_pixels)
    return request


def _check_size(width: int, height: int, model: Capabilities, max_pixels: int) -> None:
    asked = f"is {width}x{height}"
    if model.multiple is None:
        if (width, height) != (model.side, model.side):
            raise _invalid("size", f"{asked}, but this model draws only {model.side}x{model.side}.")
    elif any(side not in range(model.multiple, _MAX_SIDE + 1, model.multiple) for side in (width, height)):
        allowed = f"a multiple of {model.multiple}, from {model.multiple} to {_MAX_SIDE}"
        raise _invalid("size", f"{asked}, but each side must be {allowed}.")
    if width * height > max_pixels:
        limit = f"the limit is {max_pixels} (--max-image-pixels)"
        raise _invalid("size", f"{asked}, which is {width * height} pixels, and {limit}.")


def _invalid(param: str, problem: str) -> InvalidRequestError:
    return InvalidRequestError(f"{param} {problem}", param=param)
