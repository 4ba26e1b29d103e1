"""Qwen-Image's spec."""

from tutti.families import FamilySpec, ModelSize, TinyModel
from tutti.hub import ModelFiles
from tutti.memory.footprint import Footprint, decoder_footprint
from tutti.settings import Flag


def _footprint(role: str, files: ModelFiles) -> Footprint:
    text, denoiser = (files.read_json(f"{part}/config.json") for part in ("text_encoder", "transformer"))
    encoder = decoder_footprint(text.get("text_config") or text)
    hidden = denoiser["num_attention_heads"] * denoiser["attention_head_dim"]
    # A block has two streams, each with attention (4), an MLP (8) and modulations (6).
    blocks = denoiser["num_layers"] * 36 * hidden**2
    channels = files.read_json("vae/config.json")["base_dim"]
    return Footprint(
        # The encoder has no head. The VAE's decoder is in proportion to the published one.
        weights=blocks + encoder.block_weights + encoder.weights // 2 + 8000 * channels**2,
        offloaded={"encoder": encoder.block_weights, "all": encoder.block_weights + blocks},
        # The peak is in the VAE's last layers, for a picture of the default size.
        other_values=12 * channels * 1024**2,
    )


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
    footprint=_footprint,
    flags=[TRUE_CFG_SCALE],
    overflows_float16=True,
    sizes=[ModelSize("Qwen/Qwen-Image", 55.3, 0)],
    tiny_model=TinyModel("Qwen-Image", {"model": f"{__package__}.tiny:save_qwen_image"}),
)
