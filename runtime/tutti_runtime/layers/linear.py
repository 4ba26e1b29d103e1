"""Linear layers and embeddings from a checkpoint, whether or not their weights are quantized or cached."""

from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from tutti_runtime.backends.base import Backend, Op
from tutti_runtime.backends.packed_ops import PackedWeight
from tutti_runtime.checkpoints.cache.weights import Use, cached
from tutti_runtime.checkpoints.quantized.rounding import as_asked
from tutti_runtime.checkpoints.quantized.weights import Fp8Weight, IntegerWeight, Weight, concatenated
from tutti_runtime.checkpoints.reader import Checkpoint

# One matrix product: the outputs of each of its layers, by name, and the inputs that they share.
Product = tuple[Mapping[str, int], int]
# A product's weight, or several if the formats of its layers differ.
Weights = Sequence[Weight | PackedWeight]


def fused_linear(
    checkpoint: Checkpoint,
    backend: Backend,
    outputs: dict[str, int],
    inputs: int,
    *,
    bias: bool = False,
    in_decoder: bool = False,
    use: Use = Use.EVERY_STEP,
) -> Op:
    """One matrix product for the named layers, which read the same input. Outputs are concatenated.

    `--quantization int4` applies only `in_decoder`.
    """
    (weights,) = load_products(checkpoint, backend, [(outputs, inputs)], in_decoder, use)
    return joined_linear(backend, weights, fused_bias(checkpoint, outputs, required=bias))


def load_products(
    checkpoint: Checkpoint, backend: Backend, products: Sequence[Product], in_decoder: bool, use: Use
) -> Sequence[Weights]:
    """The products share one entry of the weight cache."""

    def take(layer: str, outputs: int, inputs: int) -> Weight:
        weight = checkpoint.take_weight(layer, outputs, inputs)
        return as_asked(weight, layer, backend.settings) if in_decoder else weight

    def each() -> Iterator[list[Weight]]:
        for outputs, inputs in products:
            yield concatenated([take(layer, size, inputs) for layer, size in outputs.items()])

    def pack() -> list[list[PackedWeight]]:
        return [[backend.pack(weight) for weight in weights] for weights in each()]

    layers = [layer for outputs, _ in products for layer in outputs]
    return cached(checkpoint, backend, layers, (products, in_decoder), use, pack) or list(each())


def fused_bias(checkpoint: Checkpoint, outputs: Mapping[str, int], *, required: bool) -> Tensor | None:
    """Some quantizers add a bias to a layer that had none."""
    found = [(checkpoint.take_bias(layer, size, required=required), size) for layer, size in outputs.items()]
    if all(bias is None for bias, _ in found):
        return None
    return torch.cat([torch.zeros(size) if bias is None else bias for bias, size in found])


def joined_linear(backend: Backend, weights: Weights, bias: Tensor | None = None) -> Op:
    sizes = [len(weight) for weight in weights]
    biases = [None] * len(sizes) if bias is None else bias.split_with_sizes(sizes)
    layers = [linear(backend, *pair) for pair in zip(weights, biases, strict=True)]
    return layers[0] if len(layers) == 1 else backend.joined_linear(layers)


def linear(backend: Backend, weight: Weight | PackedWeight, bias: Tensor | None = None) -> Op:
    if isinstance(weight, Tensor):
        return backend.linear(weight, bias)
    if isinstance(weight, PackedWeight):
        return backend.packed_linear(weight, bias)
    return backend.quantized_linear(weight, bias)


def embedding(backend: Backend, weight: Weight) -> Op:
    return backend.embedding(weight) if isinstance(weight, Tensor) else backend.quantized_embedding(weight)


def load_table(checkpoint: Checkpoint, backend: Backend, layer: str, rows: int | None, width: int) -> Weight:
    """An embedding's weight. From the weight cache, only the parts that requests read take memory."""

    def take() -> Weight:
        return checkpoint.take_weight(layer, rows, width)

    recipe = "table", layer, rows, width
    stored = cached(checkpoint, backend, [layer], recipe, Use.BY_ROW, lambda: [[_stored_table(take())]])
    return _restored_table(stored[0][0]) if stored else take()


def _stored_table(table: Weight) -> PackedWeight:
    fields = {"plain": table} if isinstance(table, Tensor) else vars(table)
    layout = {name: value for name, value in fields.items() if isinstance(value, int)}
    return PackedWeight(len(table), layout, {name: x for name, x in fields.items() if isinstance(x, Tensor)})


def _restored_table(stored: PackedWeight) -> Weight:
    if "plain" in stored.tensors:
        return stored.tensors["plain"]
    kind = IntegerWeight if "bits" in stored.layout else Fp8Weight
    return kind(**stored.layout, **stored.tensors)  # type: ignore[arg-type]
