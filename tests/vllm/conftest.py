import os
from pathlib import Path

import pytest
from huggingface_hub.constants import HF_HOME


@pytest.fixture(scope="session", autouse=True)
def plain_cpu(tmp_path_factory):
    """Makes `plain_cpu` the platform of every vLLM that the tests start."""
    folder = tmp_path_factory.mktemp("platform")
    (package := folder / "plain_cpu-0.dist-info").mkdir()
    (package / "METADATA").write_text("Name: plain-cpu\nVersion: 0\n")
    (package / "entry_points.txt").write_text(
        "[vllm.platform_plugins]\nplain = tests.vllm.plain_cpu:plugin\n"
    )
    variables = {
        "PYTHONPATH": os.pathsep.join([str(folder), str(Path(__file__).parents[2])]),
        "XDG_CACHE_HOME": str(folder),
        # The models stay where they were.
        "HF_HOME": HF_HOME,
        "VLLM_CACHE_ROOT": os.path.expanduser("~/.cache/vllm"),  # noqa: PTH111
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "VLLM_NO_USAGE_STATS": "1",
        # One process for one rank, and no thread pinned to a core.
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        "OMP_NUM_THREADS": "1",
        # Traces the model as on a GPU, but saves the minutes that a C++ compiler would take.
        "VLLM_CPU_CI_ENV": "1",
    }
    with pytest.MonkeyPatch.context() as patch:
        for name, value in variables.items():
            patch.setenv(name, value)
        yield
