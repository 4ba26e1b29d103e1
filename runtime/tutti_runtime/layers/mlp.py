"""A block's feed-forward half: one MLP, or a mixture of them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tutti_runtime.backends.base import Backend, GroupedOp
from tutti_runtime.backends.decoder_ops import RoutedExperts
from tutti_runtime.backends.packed_ops import PackedWeight
from tutti_runtime.checkpoints.cache.weights import Use
from tutti_runtime.checkpoints.quantized.weights import QuantizedWeight
from tutti_runtime.checkpoints.reader import Checkpoint
from tutti_runtime.layers.config import DecoderConfig, ExpertsConfig
from tutti_runtime.layers.linear import Product, Weights, fused_linear, joined_linear, load_products


def feed_forward(
    config: DecoderConfig, checkpoint: Checkpoint, name: str, index: int, backend: Backend
) -> "Mlp | Experts":
    if config.experts is None or index in config.experts.dense_layers:
        return Mlp(config.hidden, config.ffn, checkpoint, name, backend, bias=config.mlp_bias)
    return Experts(config.hidden, config.experts, checkpoint, name, backend)


class Mlp:
    def __init__(
        self,
        hidden: int,
        ffn: int,
        checkpoint: Checkpoint,
        name: str,
        backend: Backend,
        *,
        bias: bool = False,
    ) -> None:
        gate_up = {f"{name}.gate_proj": ffn, f"{name}.up_proj": ffn}
        self.gate_up = fused_linear(checkpoint, backend, gate_up, hidden, bias=bias, in_decoder=True)
        down = {f"{name}.down_proj": hidden}
        self.down = fused_linear(checkpoint, backend, down, ffn, bias=bias, in_decoder=True)
        self._swiglu = backend.swiglu

    def __call__(self, x: Tensor) -> Tensor:
        return self.down(self._swiglu(self.gate_up(x)))


class Experts:
    def __init__(
        self, hidden: int, config: ExpertsConfig, checkpoint: Checkpoint, name: str, backend: Backend
    ) -> None:
        router = fused_linear(checkpoint, backend, {f"{name}.gate": config.count}, hidden)
        products: list[Product] = []
        for expert in (f"{name}.experts.{i}" for i in range(config.count)):
            products.append(({f"{expert}.gate_proj": config.ffn, f"{expert}.up_proj": config.ffn}, hidden))
            products.append(({f"{expert}.down_proj": hidden}, config.ffn))
        weights = load_products(checkpoint, backend, products, in_decoder=True, use=Use.ROUTED)
        mix = _mixture(backend, weights[0::2], weights[1::2], config)
        self.shared = shared_gate = None
        if config.shared_ffn:
            self.shared = Mlp(hidden, config.shared_ffn, checkpoint, f"{name}.shared_expert", backend)
            shared_gate = fused_linear(checkpoint, backend, {f"{name}.shared_expert_gate": 1}, hidden)
        self.routed = RoutedExperts(router, mix, shared_gate)

    def __call__(self, x: Tensor) -> Tensor:
        out, gate = self.routed.mix(x, self.routed.router(x)), self.routed.shared_gate
        return out + gate(x).sigmoid() * self.shared(x) if gate and self.shared else out


def _mixture(
    backend: Backend, gate_up: Sequence[Weights], down: Sequence[Weights], config: ExpertsConfig
) -> Callable[[Tensor, Tensor], Tensor]:
    routing = config.per_token, config.normalized
    if all(len(weights) == 1 for weights in gate_up):
        ups: list[Any] = [weight for (weight,) in gate_up]
        downs: list[Any] = [weight for (weight,) in down]
        if isinstance(ups[0], PackedWeight):
            return backend.packed_experts(ups, downs, *routing)
        if all(isinstance(weight, Tensor) for weight in ups + downs):
            return backend.experts(torch.stack(ups), torch.stack(downs), *routing)
        if all(isinstance(weight, QuantizedWeight) for weight in ups + downs):
            return backend.quantized_experts(ups, downs, *routing)
    halves: list[Any] = [gate_up, down]
    project_up, project_down = (backend.mixed_grouped_linear(x) or _one_by_one(backend, x) for x in halves)
    return backend.mixture(project_up, project_down, config.count, *routing)


def _one_by_one(backend: Backend, experts: Sequence[Weights]) -> GroupedOp:
    """For a layer that is quantized in part: tools spare the experts that their calibration never reached."""
    layers = [joined_linear(backend, weights) for weights in experts]

    def multiply(x: Tensor, ends: Tensor) -> Tensor:
        pieces = zip(layers, x.tensor_split(ends[:-1].tolist()), strict=True)
        return torch.cat([layer(rows) for layer, rows in pieces if len(rows)])

    return multiply
