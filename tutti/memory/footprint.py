"""What a stage holds in memory, counted in values. The dtype and the quantization turn these into bytes."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from tutti.positions import max_positions

Json = dict[str, Any]


@dataclass(frozen=True)
class Pictures:
    """An encoder that sees a picture whole, so that its memory grows with the picture."""

    token_pixels: int
    default_pixels: int
    # The peak of live values, for each token of the picture.
    token_values: int


@dataclass(frozen=True, kw_only=True)
class Footprint:
    # The weights that stay whole and on the first card: embeddings, heads, encoders, a vocoder.
    weights: int = 0
    # Of those, a decoder's embeddings and head, which tensor parallelism divides.
    table_weights: int = 0
    # The weights of a decoder's blocks, which can be quantized, and split over cards.
    block_weights: int = 0
    layers: int = 1
    # The numbers of cards that tensor parallelism can divide its attention heads between. Empty if unknown.
    parallel_sizes: tuple[int, ...] = ()
    # For each value of `--image-offload`, how many of `weights` stay on the host.
    offloaded: Mapping[str, int] = field(default_factory=dict)
    # For each token of the KV cache: the keys and values of all layers, and the states kept for a talker.
    kv_values: int = 0
    state_values: int = 0
    max_positions: int = 0
    # The peak of live values: for each token of a step, for each stream of a vocoder's batch, and besides.
    step_values: int = 0
    stream_values: int = 0
    other_values: int = 0
    vocabulary: int = 0
    pictures: Pictures | None = None
    # Whether the stage also loads `--asr-model`.
    loads_asr: bool = False


def decoder_footprint(config: Json, other_weights: int = 0) -> Footprint:
    """A decoder like Llama's, dense or with experts, with its embeddings and head. It leaves out norms."""
    hidden, layers, heads = config["hidden_size"], config["num_hidden_layers"], config["num_attention_heads"]
    head_dim = config.get("head_dim") or hidden // heads
    kv_heads = config.get("num_key_value_heads") or heads
    queries, keys = heads * head_dim, kv_heads * head_dim
    if experts := config.get("num_experts") or config.get("num_local_experts"):
        width, shared = config["moe_intermediate_size"], config.get("shared_expert_intermediate_size") or 0
        ffn, live = experts * width + shared, config["num_experts_per_tok"] * (3 * width + 4 * hidden)
    else:
        ffn = config["intermediate_size"]
        live = 3 * ffn
    tables = 2 * config["vocab_size"] * hidden  # A card has a copy of a tied head too.
    return Footprint(
        weights=tables + other_weights,
        table_weights=tables,
        block_weights=layers * hidden * (2 * queries + 2 * keys + 3 * ffn),
        layers=layers,
        parallel_sizes=_parallel_sizes(heads, kv_heads),
        kv_values=2 * layers * keys,
        max_positions=max_positions(config),
        step_values=live + 6 * hidden,
        vocabulary=config["vocab_size"],
    )


def _parallel_sizes(heads: int, kv_heads: int) -> tuple[int, ...]:
    """As in vLLM, each key head is on one card, or has copies on equally many."""
    sizes = (size for size in range(1, heads + 1) if heads % size == 0)
    return tuple(size for size in sizes if kv_heads % size == 0 or size % kv_heads == 0)


def transformer_weights(layers: int, hidden: int, ffn: int, *, is_gated: bool = False) -> int:
    """The blocks of an encoder, whose attention has as many keys as queries."""
    return layers * hidden * (4 * hidden + (3 if is_gated else 2) * ffn)
