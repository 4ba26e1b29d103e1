"""Qwen-Image's spec."""

from tutti.families import FamilySpec, ModelSize, TinyModel

SPEC = FamilySpec(
    sizes=[ModelSize("Qwen/Qwen-Image", 55.3, 0)],
    tiny_model=TinyModel("Qwen-Image", {"model": f"{__package__}.tiny:save_qwen_image"}),
)
