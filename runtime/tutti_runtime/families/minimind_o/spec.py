"""MiniMind-O's spec and flags."""

from tutti.families import FamilySpec, ModelSize, TinyModel
from tutti.hub import BareWeights
from tutti.settings import Flag, ModelSettings

_HUB_NAME = "jingyaogong/minimind-3o"


def _model_flag(name: str, text: str) -> Flag[str]:
    return Flag(name, getattr(ModelSettings, name), str, "MODEL", text)


AUDIO_ENCODER = _model_flag("audio_encoder", "MiniMind-O's audio encoder")
VISION_ENCODER = _model_flag("vision_encoder", "MiniMind-O's vision encoder")
CODEC_MODEL = _model_flag("codec_model", "MiniMind-O's audio codec")
SPEAKER_MODEL = _model_flag("speaker_model", "MiniMind-O's speaker encoder for recorded voices, or 'none'")

SPEC = FamilySpec(
    flags=[AUDIO_ENCODER, VISION_ENCODER, CODEC_MODEL, SPEAKER_MODEL],
    # The authors also publish bare weights, which use the tokenizer of the hub checkpoint.
    weight_files={"*.pth": lambda name: BareWeights(name, _HUB_NAME)},
    sizes=[ModelSize(_HUB_NAME, 1.4, 0.3)],
    tiny_model=TinyModel(
        "MiniMind-O",
        {
            "model": f"{__package__}.tiny:save_minimind_o",
            "codec_model": f"{__package__}.tiny_mimi:save_tiny_mimi",
        },
    ),
)
