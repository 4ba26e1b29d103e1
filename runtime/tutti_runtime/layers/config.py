"""The sizes of a decoder, from a checkpoint's config.json."""

from dataclasses import dataclass, field
from typing import Any, Self

from tutti.errors import SetupError


@dataclass(frozen=True)
class ExpertsConfig:
    count: int
    per_token: int
    ffn: int
    # Whether the chosen experts' weights are scaled to sum to 1.
    normalized: bool
    # The width of an expert that every token uses, behind a gate of its own. 0 if there is none.
    shared_ffn: int
    # The blocks that have a dense MLP instead of experts.
    dense_layers: frozenset[int]


@dataclass(frozen=True)
class DecoderConfig:
    layers: int
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    ffn: int
    eps: float
    max_positions: int
    # As transformers' `rope_parameters`: "rope_theta", "rope_type" and what that type needs.
    rope: dict[str, Any] = field(default_factory=dict)
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    experts: ExpertsConfig | None = None

    @classmethod
    def read(
        cls, config: dict[str, Any], *, qkv_bias: bool = False, qk_norm: bool = False, moe: bool = False
    ) -> Self:
        """The keywords turn on features that the architecture always has, whatever its config says."""
        _refuse_unsupported(config)
        try:
            heads = config["num_attention_heads"]
            rope = _rope(config)
            return cls(
                layers=config["num_hidden_layers"],
                hidden=config["hidden_size"],
                heads=heads,
                kv_heads=config.get("num_key_value_heads") or heads,
                head_dim=config.get("head_dim") or config["hidden_size"] // heads,
                ffn=config["intermediate_size"],
                eps=config.get("rms_norm_eps", 1e-6),
                max_positions=_max_positions(config, rope),
                rope=rope,
                qkv_bias=qkv_bias or config.get("attention_bias", False),
                out_bias=config.get("attention_bias", False),
                mlp_bias=config.get("mlp_bias", False),
                qk_norm=qk_norm,
                experts=_experts(config) if moe else None,
            )
        except KeyError as error:
            raise SetupError(f"The model's config.json lacks {error}. Download it again.") from error


def _refuse_unsupported(config: dict[str, Any]) -> None:
    if (activation := config.get("hidden_act", "silu")) != "silu":
        raise SetupError(f"The model's hidden_act is {activation!r}. Choose a model that uses 'silu'.")


def _experts(config: dict[str, Any]) -> ExpertsConfig:
    every = config.get("decoder_sparse_step", 1)
    between = (layer for layer in range(config["num_hidden_layers"]) if (layer + 1) % every)
    return ExpertsConfig(
        count=config.get("num_experts") or config["num_local_experts"],
        per_token=config["num_experts_per_tok"],
        ffn=config["moe_intermediate_size"],
        normalized=config["norm_topk_prob"],
        shared_ffn=config.get("shared_expert_intermediate_size") or 0,
        dense_layers=frozenset([*(config.get("mlp_only_layers") or ()), *between]),
    )


def _rope(config: dict[str, Any]) -> dict[str, Any]:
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


def _max_positions(config: dict[str, Any], rope: dict[str, Any]) -> int:
    positions: int = config["max_position_embeddings"]
    if rope["rope_type"] == "yarn":
        positions = max(positions, int(rope["original_max_position_embeddings"] * rope["factor"]))
    if config.get("use_sliding_window") and config.get("sliding_window"):
        # There is no windowed attention here. Up to the window's length, full attention is the same.
        positions = min(positions, config["sliding_window"])
    return positions
