"""A stand-in for torch_npu: a simulated `npu` device that computes on the CPU.

Put tests/simulator on PYTHONPATH, and set SIMULATED_NPU to a chip in `chip.VERSIONS`. Importing this
registers a device for the whole process, so tests use it only in child processes.

It shows that calls are well formed and mean the right thing, as far as the vendor's sources say. It cannot
show a kernel's rounding, speed or memory, nor faults of asynchrony.
"""

import torch
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from torch_npu import attention, npu, operators, products, schemas, tensor  # noqa: F401 (they register)

__version__ = "2.10.0.post4+simulated"

_setup_privateuseone_for_python_backend("npu", backend_module=npu)

for _namespace, _name in schemas.NAMES:
    globals()[_name] = getattr(getattr(torch.ops, _namespace), _name)


def npu_fusion_attention(*arguments, **options):
    """transformers and diffusers import this name wherever torch_npu is installed."""
    raise NotImplementedError("npu_fusion_attention is not simulated")
