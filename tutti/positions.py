"""A decoder's rotary embedding and context length, from its config. The memory plan reads them too."""

from typing import Any


def rope_parameters(config: dict[str, Any]) -> dict[str, Any]:
    # Published checkpoints have `rope_theta` and `rope_scaling`; those saved again have `rope_parameters`.
    given = config.get("rope_parameters") or config.get("rope_scaling") or {}
    rope = {
        "rope_theta": config.get("rope_theta", 10000.0),
        "rope_type": given.get("type", "default"),
        "original_max_position_embeddings": config["max_position_embeddings"],
        **given,
    }
    # Qwen2.5-VL's "mrope" is not a scaling method. It only says that there is an `mrope_section`.
    return rope | {"rope_type": "default"} if rope["rope_type"] == "mrope" else rope


def max_positions(config: dict[str, Any]) -> int:
    rope = rope_parameters(config)
    positions: int = config["max_position_embeddings"]
    if rope["rope_type"] == "yarn":
        positions = max(positions, int(rope["original_max_position_embeddings"] * rope["factor"]))
    if config.get("use_sliding_window") and config.get("sliding_window"):
        # There is no windowed attention here. Up to the window's length, full attention is the same.
        positions = min(positions, config["sliding_window"])
    return positions
