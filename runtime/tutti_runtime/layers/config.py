"""The sizes of a decoder, from a checkpoint's config.json."""

from dataclasses import dataclass, field
from typing import Any, Self

from tutti.errors import SetupError
from tutti.positions import max_positions, rope_parameters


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
            return cls(
                layers=config["num_hidden_layers"],
                hidden=config["hidden_size"],
                heads=heads,
                kv_heads=config.get("num_key_value_heads") or heads,
                head_dim=config.get("head_dim") or config["hidden_size"] // heads,
                ffn=config["intermediate_size"],
                eps=config.get("rms_norm_eps", 1e-6),
                max_positions=max_positions(config),
                rope=rope_parameters(config),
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
