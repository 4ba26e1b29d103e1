"""The specs of Qwen2.5-Omni, Qwen3-Omni, and Qwen2.5-VL, which Qwen2.5-Omni's thinker is built on."""

from tutti.families import FamilySpec, ModelSize, TinyModel

_TINY = f"{__package__}.tiny"

QWEN2_5_VL = FamilySpec(
    sizes=[ModelSize("Qwen/Qwen2.5-VL-3B-Instruct", 7.8), ModelSize("Qwen/Qwen2.5-VL-7B-Instruct", 16.9)],
    tiny_model=TinyModel("Qwen2.5-VL", {"model": f"{_TINY}:save_qwen2_5_vl"}, ["image"]),
)
QWEN2_5_OMNI = FamilySpec(
    # The vocoder is stored in float32, and its sound changes by some percent in bfloat16.
    float32_stages=["code2wav"],
    sizes=[ModelSize("Qwen/Qwen2.5-Omni-3B", 9.4, 2.6), ModelSize("Qwen/Qwen2.5-Omni-7B", 17.9, 4.5)],
    tiny_model=TinyModel(
        "Qwen2.5-Omni", {"model": f"{_TINY}:save_qwen2_5_omni"}, ["image", "audio"], codec_frames=(65, 40)
    ),
)
QWEN3_OMNI = FamilySpec(
    # The thinker is nine tenths of the weights, and the whole model only just fits an 80 GB card.
    memory_weights={"thinker": 88, "talker": 11, "code2wav": 1},
    sizes=[ModelSize("Qwen/Qwen3-Omni-30B-A3B-Instruct", 63.4, 7.5)],
    tiny_model=TinyModel("Qwen3-Omni", {"model": f"{_TINY}:save_qwen3_omni"}, ["image", "audio"]),
)
