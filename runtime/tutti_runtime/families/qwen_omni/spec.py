"""The specs of Qwen2.5-Omni, Qwen3-Omni, and Qwen2.5-VL, which Qwen2.5-Omni's thinker is built on."""

from tutti.families import FamilySpec, ModelSize, TinyModel
from tutti_runtime.families.qwen_omni import footprints

_TINY = f"{__package__}.tiny"

QWEN2_5_VL = FamilySpec(
    footprint=footprints.qwen2_5_vl,
    sizes=[
        ModelSize("Qwen/Qwen2.5-VL-3B-Instruct", 7.8, awq_edition="Qwen/Qwen2.5-VL-3B-Instruct-AWQ"),
        ModelSize("Qwen/Qwen2.5-VL-7B-Instruct", 16.9, awq_edition="Qwen/Qwen2.5-VL-7B-Instruct-AWQ"),
    ],
    tiny_model=TinyModel("Qwen2.5-VL", {"model": f"{_TINY}:save_qwen2_5_vl"}, ["image"]),
)
QWEN2_5_OMNI = FamilySpec(
    # The vocoder is stored in float32, and its sound changes by some percent in bfloat16.
    float32_stages=["code2wav"],
    footprint=footprints.qwen2_5_omni,
    sizes=[
        ModelSize("Qwen/Qwen2.5-Omni-3B", 9.4, 2.6),
        ModelSize("Qwen/Qwen2.5-Omni-7B", 17.9, 4.5, awq_edition="Qwen/Qwen2.5-Omni-7B-AWQ"),
    ],
    tiny_model=TinyModel(
        "Qwen2.5-Omni", {"model": f"{_TINY}:save_qwen2_5_omni"}, ["image", "audio"], codec_frames=(65, 40)
    ),
)
QWEN3_OMNI = FamilySpec(
    footprint=footprints.qwen3_omni,
    sizes=[ModelSize("Qwen/Qwen3-Omni-30B-A3B-Instruct", 63.4, 7.5)],
    tiny_model=TinyModel("Qwen3-Omni", {"model": f"{_TINY}:save_qwen3_omni"}, ["image", "audio"]),
)
