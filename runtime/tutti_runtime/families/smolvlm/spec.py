"""The specs of SmolVLM and Idefics3 (`idefics3`), and of SmolVLM2 (`smolvlm`). They have one architecture."""

from dataclasses import replace

from tutti.families import FamilySpec, ModelSize, Preset, TinyModel
from tutti.hub import ModelFiles
from tutti.memory.footprint import Footprint, decoder_footprint, transformer_weights

SMALL = "HuggingFaceTB/SmolVLM-256M-Instruct"
VIDEO = "HuggingFaceTB/SmolVLM2-500M-Video-Instruct"

# The published files leave out every size that equals transformers' default.
_TEXT = {
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "max_position_embeddings": 2048,
    "vocab_size": 32000,
}
_VISION = {
    "hidden_size": 1152,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "image_size": 224,
    "patch_size": 32,
}


def _footprint(role: str, files: ModelFiles) -> Footprint:
    config = files.read_json("config.json")
    text, vision = _TEXT | (config.get("text_config") or {}), _VISION | (config.get("vision_config") or {})
    width, ffn = vision["hidden_size"], vision["intermediate_size"]
    connector = width * config.get("scale_factor", 2) ** 2 * text["hidden_size"]
    decoder = decoder_footprint(
        text, transformer_weights(vision["num_hidden_layers"], width, ffn) + connector
    )
    # Tiles are encoded two at a time, whatever the picture's size.
    patches = 2 * (vision["image_size"] // vision["patch_size"]) ** 2
    return replace(decoder, other_values=patches * (6 * width + 2 * ffn), loads_asr=True)


def _presets(name: str, checkpoint: str) -> dict[str, Preset]:
    """The hub name is a preset too, so that both names serve the model in the same way."""
    return dict.fromkeys((name, checkpoint), Preset(checkpoint, suits_int8=True))


IDEFICS3 = FamilySpec(
    footprint=_footprint,
    presets=_presets("smolvlm", SMALL),
    sizes=[ModelSize("smolvlm", 0.8), ModelSize("HuggingFaceM4/Idefics3-8B-Llama3", 17.2)],
)
SMOLVLM = FamilySpec(
    footprint=_footprint,
    presets=_presets("smolvlm2", VIDEO),
    sizes=[ModelSize("smolvlm2", 1.3), ModelSize("HuggingFaceTB/SmolVLM2-2.2B-Instruct", 4.8)],
    tiny_model=TinyModel("SmolVLM2", {"model": f"{__package__}.tiny:save_checkpoint"}, ["image"]),
)
