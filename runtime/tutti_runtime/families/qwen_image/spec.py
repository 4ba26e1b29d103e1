"""Qwen-Image's spec."""

from tutti.families import FamilySpec, ModelSize, TinyModel
from tutti.settings import Flag


def _scale(text: str) -> float:
    if not (text.replace(".", "", 1).isdecimal() and float(text) <= 20):
        raise ValueError("must be a number from 0 to 20")
    return float(text)


TRUE_CFG_SCALE: Flag[float | None] = Flag(
    "true_cfg_scale",
    None,
    _scale,
    "SCALE",
    "Qwen-Image's guidance for a request that sets none. Give 1, which is none, for a distilled edition "
    "(default: 4, or 1 if its config shows that it is distilled)",
)

SPEC = FamilySpec(
    flags=[TRUE_CFG_SCALE],
    overflows_float16=True,
    sizes=[ModelSize("Qwen/Qwen-Image", 55.3, 0)],
    tiny_model=TinyModel("Qwen-Image", {"model": f"{__package__}.tiny:save_qwen_image"}),
)
