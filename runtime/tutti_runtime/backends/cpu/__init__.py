"""The tuned CPU back end: our own kernels where they can be built, else the best that torch ships."""

from tutti.settings import ComputeSettings
from tutti_runtime.backends.base import Backend
from tutti_runtime.backends.cpu.build import load_kernels
from tutti_runtime.backends.cpu.native_backend import NativeCpuBackend
from tutti_runtime.backends.cpu.torch_backend import StockCpuBackend


def cpu_backend(device: str, settings: ComputeSettings, core_share: float = 1.0) -> Backend:
    # vLLM computes in the dtype of the back end's tensors, which for our kernels is always float32.
    is_narrowed = settings.dtype == "bfloat16" or settings.quantization == "int8"
    is_ours = settings.dtype != "float16" and not (is_narrowed and settings.engine == "vllm")
    if is_ours and (kernels := load_kernels()) is not None:
        return NativeCpuBackend(device, settings, core_share, kernels)
    return StockCpuBackend(device, settings, core_share)
