"""The specs of text-only models with Llama's architecture."""

from tutti.families import FamilySpec, ModelSize, Preset
from tutti.settings import DEFAULT_VISION_MODEL
from tutti.v1.stage_pb2 import Sampling

# The checkpoint has no sampling defaults, and at temperature 1 such a small model writes nonsense.
_COMPACT = Preset(
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    Sampling(temperature=0.5, top_p=0.9),
    suits_int8=True,
    vision_model=DEFAULT_VISION_MODEL,
)

LLAMA = FamilySpec(presets={"compact": _COMPACT}, sizes=[ModelSize("compact", 0.6)])
QWEN3 = FamilySpec(sizes=[ModelSize("Qwen/Qwen3-1.7B", 3.8), ModelSize("Qwen/Qwen3-8B", 16.7)])
