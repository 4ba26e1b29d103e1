"""Whisper's spec."""

from tutti.families import FamilySpec
from tutti.hub import ModelFiles
from tutti.memory.footprint import Footprint, transformer_weights


def _footprint(role: str, files: ModelFiles) -> Footprint:
    config = files.read_json("config.json")
    width, layers = config["d_model"], config["decoder_layers"]
    encoder = transformer_weights(config["encoder_layers"], width, config["encoder_ffn_dim"])
    decoder = transformer_weights(layers, width, config["decoder_ffn_dim"]) + layers * 4 * width**2
    # One window: the keys and values that the decoder reads, and the encoder's widest layer.
    window = config["max_source_positions"] * (2 * layers * width + 3 * config["encoder_ffn_dim"])
    return Footprint(weights=encoder + decoder + 2 * config["vocab_size"] * width, other_values=window)


SPEC = FamilySpec(footprint=_footprint)
