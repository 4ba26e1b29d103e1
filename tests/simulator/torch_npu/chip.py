"""Which chip is simulated, its process-wide switches, and a tally for tests to read."""

import collections
import os
import threading
from types import SimpleNamespace

VERSIONS = {"910": 223, "310p": 202, "910a": 101}
ND, FRACTAL_NZ = 2, 29

NAME = os.environ.get("SIMULATED_NPU", "910")
IS_310P = NAME == "310p"
COUNT = int(os.environ.get("SIMULATED_NPU_COUNT", 2))
# Small, since a KV cache takes most of it.
MEMORY = int(os.environ.get("SIMULATED_NPU_BYTES", 48 << 20))
# Without the NNAL libraries, the operators whose names begin with "_npu" exist and cannot be called.
HAS_NNAL = "SIMULATED_NPU_LACKS_NNAL" not in os.environ

# Each starts as it does on the chip.
compiler = SimpleNamespace(jit_compile=IS_310P)
config = SimpleNamespace(allow_internal_format=IS_310P)
conv = SimpleNamespace(allow_hf32=True)
# A process has one ATB context, on the card of its first "_npu" operator, and a failed launch raises nothing.
# The sources do not say whether that context serves other cards. Here it does not, unless this is set.
atb = SimpleNamespace(card=None, serves_all="SIMULATED_NPU_SHARES_ATB" in os.environ)

# Operators by name, "replay", and "npu:N" for the operators that each device ran.
calls = collections.Counter()
largest = SimpleNamespace(bytes=0)


class _Thread(threading.local):
    device = 0
    stream = None
    # The graph that it records, and the task that it is reissuing.
    graph = None
    task = None


thread = _Thread()


class RejectedError(RuntimeError):
    """The chip would fail here, fall back to the host, or give a wrong result."""


def require(condition, rule):
    if not condition:
        raise RejectedError(f"the simulated {NAME} rejects this: {rule}")
