"""A block's feed-forward half: one MLP, or a mixture of them."""

import torch
from torch import Tensor

from tutti_runtime.backends.base import Backend, Op
from tutti_runtime.checkpoints.reader import Checkpoint
from tutti_runtime.layers.config import DecoderConfig, ExpertsConfig
from tutti_runtime.layers.linear import fused_linear


def feed_forward(
    config: DecoderConfig, checkpoint: Checkpoint, name: str, index: int, backend: Backend
) -> Op:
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
        self.gate_up = fused_linear(checkpoint, backend, gate_up, hidden, bias=bias)
        self.down = fused_linear(checkpoint, backend, {f"{name}.down_proj": hidden}, ffn, bias=bias)
        self._swiglu = backend.swiglu

    def __call__(self, x: Tensor) -> Tensor:
        return self.down(self._swiglu(self.gate_up(x)))


class Experts:
    def __init__(
        self, hidden: int, config: ExpertsConfig, checkpoint: Checkpoint, name: str, backend: Backend
    ) -> None:
        def stacked(parts: tuple[str, ...], outputs: int, inputs: int) -> Tensor:
            names = [f"{name}.experts.{i}.{part}_proj.weight" for i in range(config.count) for part in parts]
            weights = torch.cat([checkpoint.take(n, outputs, inputs) for n in names])
            return weights.view(config.count, -1, inputs)

        self._config = config
        self._router = fused_linear(checkpoint, backend, {f"{name}.gate": config.count}, hidden)
        gate_up, down = stacked(("gate", "up"), config.ffn, hidden), stacked(("down",), hidden, config.ffn)
        self._mix = backend.experts(gate_up, down, config.per_token, config.normalized)
        if config.shared_ffn:
            self._shared = Mlp(hidden, config.shared_ffn, checkpoint, f"{name}.shared_expert", backend)
            self._shared_gate = fused_linear(checkpoint, backend, {f"{name}.shared_expert_gate": 1}, hidden)

    def __call__(self, x: Tensor) -> Tensor:
        out = self._mix(x, self._router(x))
        return out + self._shared_gate(x).sigmoid() * self._shared(x) if self._config.shared_ffn else out
