"""The Ascend 310P: float16, with weights, cache and masks in the chip's tiled layout."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tutti.errors import SetupError
from tutti.settings import ComputeSettings
from tutti_runtime.backends.ascend.base import TILE, AscendPlan, Cache, ExpertsProduct, causal_mask
from tutti_runtime.backends.ascend.graphs import DecodeGraphs
from tutti_runtime.backends.ascend.quantized import QuantizedAscendBackend, is_w8a8
from tutti_runtime.backends.base import Backend, Layout, Op
from tutti_runtime.checkpoints.quantized.weights import IntegerWeight

_FRACTAL_NZ = 29
_NO_BFLOAT16 = "An ascend310p has no bfloat16. Leave out --dtype, and the weights are converted to float16."
_QWEN_OMNI = ("qwen2_5_omni", "qwen3_omni_moe")


class Ascend310PBackend(QuantizedAscendBackend):
    chip = "ascend310p"
    # A block of one head holds at most 16,384 values.
    head_sizes = (64, 128)
    most_sequences = 2000
    has_private_layouts = True
    # Its operators take workspaces that profiling does not see.
    cache_share = 0.5
    has_grouped_weights = False
    editions = (
        "the 16-bit original, or an edition in 8 bits with a scale for each output: W8A8 or W8A16, from "
        "ModelSlim or compressed-tensors"
    )
    vllm_editions = "the 16-bit original, or ModelSlim's W8A8 or W8A8S"
    # Not W8A8SC: it is stored in a file for each rank, which the thinker cannot open.
    vllm_modelslim_schemes = ("W8A8", "W8A8_DYNAMIC", "W8A8S")

    def __init__(self, device: str, settings: ComputeSettings, core_share: float = 1.0) -> None:
        if settings.dtype == "bfloat16":
            raise SetupError(_NO_BFLOAT16)
        # Its matrix units support nothing wider, so a vocoder that asks for float32 gets float16 too.
        super().__init__(device, replace(settings, dtype="float16"), core_share)
        if settings.engine != "vllm":  # vLLM gives each chip a process.
            self._check_attention()

    def _check_attention(self) -> None:
        """Writes a row to a cache and reads it back, since these operators can fail without an error.

        They belong to NNAL's library ATB. torch-npu makes one ATB context, on the card that a process uses
        first, and discards the status of each launch.
        """
        row = torch.arange(1.0, self.head_sizes[0] + 1)[None, None]
        kv, values = self.new_kv(1, 1, row.shape[2]), self.place(row)
        plan, zeros = self.plan(Layout([1], [1], [[0]], [0])), torch.zeros_like(values)
        try:
            self.write_kv(kv, zeros, values, plan)
            found = self.attend(zeros, kv, plan).cpu().float()
        except OSError as error:
            raise SetupError(
                f"The attention operators of {self.chip} cannot be loaded ({error}). Install NNAL 9.1, and "
                "source /usr/local/Ascend/nnal/atb/set_env.sh."
            ) from error
        if not torch.allclose(found, row[0], rtol=0.01):
            raise SetupError(
                f"Attention on {self.chip}:{self.device.index} did not read back the row that was written to "
                "its cache. If --device lists several chips, name one, or use --engine vllm with "
                "--tensor-parallel-size. Otherwise check that NNAL and CANN have the same version."
            )

    def _new_graphs(self) -> DecodeGraphs:
        return DecodeGraphs(self.ops, self.device)

    def bucket(self, size: int) -> int:
        """1, 4, 16, and then multiples of 16, since the chip can hold only a few graphs."""
        return (
            super().bucket(next((step for step in (1, 4, 16) if size <= step), size)) if self.graphs else size
        )

    @classmethod
    def refusal(cls, role: str, family: str, settings: ComputeSettings) -> str | None:
        elsewhere = f"Run it on another device, as with --{role}-device cpu"
        if role == "diffusion":
            return (
                "An ascend310p cannot run the diffusion stage: it has no fused attention for picture models, "
                f"and no bfloat16, without which many overflow. {elsewhere}, or give --image-model none."
            )
        if family in _QWEN_OMNI:
            return (
                f"An ascend310p cannot run the {role} of {family}: the model is made for bfloat16, and uses "
                f"operations that the chip lacks. {elsewhere}, or choose Qwen2.5-VL or MiniMind-O."
            )
        if settings.engine == "vllm" and role == "thinker" and family == "qwen2_5_vl":
            return (
                "On an ascend310p, --engine vllm runs only text models: vllm-ascend cannot give this chip "
                "the positions of pictures in Tutti's form. Leave out --engine vllm."
            )
        if settings.quantization == "int4" and role in ("thinker", "talker"):
            return f"An ascend310p has no operator for --quantization int4. Choose {cls.editions}."
        if settings.dtype == "float32" and role == "thinker":
            return "An ascend310p computes in float16 only. Leave out --dtype for the thinker."
        return _NO_BFLOAT16 if settings.dtype == "bfloat16" else None

    def upload(self, tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        return super().upload(tensor, self.dtype if (dtype or tensor.dtype) == torch.bfloat16 else dtype)

    def _tiled(self, tensor: Tensor) -> Tensor:
        """The same values, stored as FRACTAL_NZ. Only matrix products and attention may touch it."""
        tiled: Tensor = self.ops.npu_format_cast(tensor, _FRACTAL_NZ)
        return tiled

    def _matrix(self, weight: Tensor) -> Tensor:
        plain = super()._matrix(weight)
        return plain if 1 in weight.shape[-2:] else self._tiled(plain)

    def _new_blocks(self, blocks: int, heads: int, size: int, dtype: torch.dtype) -> Tensor:
        return self._tiled(self.zeros(blocks, heads * size // TILE, self.block_size, TILE))

    def _write(self, kv: Cache, k: Tensor, v: Tensor, slots: Tensor) -> None:
        self.ops._npu_reshape_and_cache(
            key=k, value=v, key_cache=kv.keys, value_cache=kv.values, slot_indices=slots
        )

    # Each mask takes 8 MiB, whatever the lengths. The two operators want different values and layouts.

    @functools.cached_property
    def _prefill_mask(self) -> Tensor:
        columns = causal_mask(-torch.inf, torch.float16).unflatten(1, (-1, TILE)).transpose(0, 1)
        return self._tiled(self.upload(columns[None].contiguous()))

    @functools.cached_property
    def _chunk_mask(self) -> Tensor:
        return self.upload(causal_mask(-10_000, torch.float16))

    def _attend(self, q: Tensor, kv: Cache, plan: AscendPlan, scale: float) -> Tensor:
        new = plan.layout.new
        if kv.uncached:
            return self._attend_uncached(q, *kv.uncached, new, scale)
        paged = {"key_cache": kv.keys, "value_cache": kv.values, "num_kv_heads": kv.heads}
        paged |= {"block_table": plan.tables, "context_lens": plan.lengths}
        if not plan.chunks:
            return _run(self.ops._npu_paged_attention, q, scale, **paged)
        operator = self.ops._npu_paged_attention_splitfuse_v2
        return _run(operator, q, scale, mask=self._chunk_mask, seq_len=_on_host(new), **paged)

    def _attend_uncached(self, q: Tensor, k: Tensor, v: Tensor, lengths: list[int], scale: float) -> Tensor:
        # Padding rows go at the end of the last sequence, where the causal mask hides them.
        rows, padding = len(q), -len(q) % TILE
        if padding:
            q, k, v = (F.pad(x, (0, 0, 0, 0, 0, padding)) for x in (q, k, v))
        packed = _packed(k, v, [*lengths[:-1], lengths[-1] + padding])
        return _run(self.ops._npu_flash_attention_v3, q, scale, mask=self._prefill_mask, **packed)[:rows]

    def _attend_windows(self, q: Tensor, k: Tensor, v: Tensor, lengths: list[int], scale: float) -> Tensor:
        # No padding is allowed here: with no mask, every query would attend to it.
        return _run(self.ops._npu_flash_attention_unpad, q, scale, **_packed(k, v, lengths))

    def attend_all(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Tensor:
        batch, _, length, size = q.shape
        if mask is None and k.shape[2] == length and size <= self.head_sizes[-1]:
            q, k, v = (x.transpose(1, 2).flatten(0, 1) for x in (q, k, v))
            out = self.attend_windows(q, k, v, [length] * batch)
            return torch.unflatten(out, 0, (batch, length)).transpose(1, 2)
        # The remaining cases have few queries. Scaling them first keeps the product within float16.
        scores = ((q * size**-0.5) @ k.mT).float()
        if mask is not None:
            scores = scores.masked_fill(~mask, torch.finfo(scores.dtype).min)
        weighted: Tensor = scores.softmax(dim=-1).to(v.dtype) @ v
        return weighted

    def _route(self, x: Tensor, chosen: Tensor, **options: Any) -> tuple[Tensor, Tensor, Tensor, bool]:
        rows, unsort, totals, _ = self.ops.npu_moe_init_routing_v2(x, chosen, **options)
        return rows, unsort, totals.long(), False

    def swiglu(self, gate_up: Tensor) -> Tensor:
        is_aligned = gate_up.shape[-1] % (2 * TILE) == 0
        return super().swiglu(gate_up) if is_aligned else Backend.swiglu(self, gate_up)

    # Quantized products

    def _int8_matrix(self, levels: Tensor) -> Tensor:
        return self._matrix(levels).t()

    def _dynamic_product(self, weight: IntegerWeight, bias: Tensor | None) -> Op:
        """The inputs stay in float16: vllm-ascend notes wrong results with a scale for each row here."""
        return self._weight_only_product(weight, bias)

    def _experts_product(self, weights: Sequence[IntegerWeight]) -> ExpertsProduct | None:
        if not is_w8a8(weights[0]):
            return None
        matrices = self._matrix(torch.stack([weight.levels() for weight in weights]))
        scales = self.upload(torch.stack([weight.scales.flatten().float() for weight in weights]))
        operator = self.ops.npu_quant_grouped_matmul_dequant
        # This chip's groups are always running totals.
        return lambda x, totals, _: operator(x, matrices, scales, totals, quant_mode="pertoken")


def _run(operator: Any, q: Tensor, scale: float, **arguments: Any) -> Tensor:
    out = torch.empty_like(q)
    operator(query=q, num_heads=q.shape[1], scale_value=scale, out=out, **arguments)
    return out


def _packed(k: Tensor, v: Tensor, lengths: list[int]) -> dict[str, Any]:
    return {"key": k, "value": v, "num_kv_heads": k.shape[1], "seq_len": _on_host(lengths)}


def _on_host(lengths: list[int]) -> Tensor:
    return torch.tensor(lengths, dtype=torch.int32)
