"""The specs of text-only models with Llama's architecture."""

from dataclasses import replace

from tutti.families import FamilySpec, ModelSize, Preset
from tutti.hub import ModelFiles
from tutti.memory.footprint import Footprint, decoder_footprint
from tutti.settings import DEFAULT_VISION_MODEL
from tutti.v1.stage_pb2 import Sampling

# The checkpoint has no sampling defaults, and at temperature 1 such a small model writes nonsense.
_COMPACT = Preset(
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    Sampling(temperature=0.5, top_p=0.9),
    suits_int8=True,
    vision_model=DEFAULT_VISION_MODEL,
)


def _footprint(role: str, files: ModelFiles) -> Footprint:
    return replace(decoder_footprint(files.read_json("config.json")), loads_asr=True)


LLAMA = FamilySpec(footprint=_footprint, presets={"compact": _COMPACT}, sizes=[ModelSize("compact", 0.6)])
QWEN2 = FamilySpec(footprint=_footprint)
QWEN3 = FamilySpec(
    footprint=_footprint,
    sizes=[
        ModelSize("Qwen/Qwen3-1.7B", 3.8),
        ModelSize("Qwen/Qwen3-8B", 16.7, awq_edition="Qwen/Qwen3-8B-AWQ"),
    ],
)
