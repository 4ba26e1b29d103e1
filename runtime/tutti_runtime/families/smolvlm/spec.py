"""The specs of SmolVLM and Idefics3 (`idefics3`), and of SmolVLM2 (`smolvlm`). They have one architecture."""

from tutti.families import FamilySpec, ModelSize, Preset, TinyModel

SMALL = "HuggingFaceTB/SmolVLM-256M-Instruct"
VIDEO = "HuggingFaceTB/SmolVLM2-500M-Video-Instruct"


def _presets(name: str, checkpoint: str) -> dict[str, Preset]:
    """The hub name is a preset too, so that both names serve the model in the same way."""
    return dict.fromkeys((name, checkpoint), Preset(checkpoint, suits_int8=True))


IDEFICS3 = FamilySpec(
    presets=_presets("smolvlm", SMALL),
    sizes=[ModelSize("smolvlm", 0.8), ModelSize("HuggingFaceM4/Idefics3-8B-Llama3", 17.2)],
)
SMOLVLM = FamilySpec(
    presets=_presets("smolvlm2", VIDEO),
    sizes=[ModelSize("smolvlm2", 1.3), ModelSize("HuggingFaceTB/SmolVLM2-2.2B-Instruct", 4.8)],
    tiny_model=TinyModel("SmolVLM2", {"model": f"{__package__}.tiny:save_checkpoint"}, ["image"]),
)
