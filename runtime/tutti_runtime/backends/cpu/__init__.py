"""The CPU back end: our own C kernels if they can be compiled, or else torch's fastest operators."""

from tutti.settings import ComputeSettings
from tutti_runtime.backends.base import Backend
from tutti_runtime.backends.cpu.build import load_kernels
from tutti_runtime.backends.cpu.native_backend import NativeCpuBackend
from tutti_runtime.backends.cpu.torch_backend import TorchCpuBackend


def cpu_backend(device: str, settings: ComputeSettings, core_share: float = 1.0) -> Backend:
    # vLLM computes in the dtype of the back end's tensors, which for our kernels is always float32.
    is_low_precision = settings.dtype == "bfloat16" or settings.quantization in ("int8", "int4")
    can_use_kernels = settings.dtype != "float16" and not (is_low_precision and settings.engine == "vllm")
    if can_use_kernels and (kernels := load_kernels()) is not None:
        return NativeCpuBackend(device, settings, core_share, kernels)
    return TorchCpuBackend(device, settings, core_share)
