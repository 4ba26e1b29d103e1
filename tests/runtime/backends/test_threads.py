import os

import psutil
import pytest

from tests.support.cgroups import lay_out_cgroups
from tutti.settings import ComputeSettings
from tutti_runtime.backends.cpu.torch_backend import TorchCpuBackend


@pytest.mark.parametrize(
    ("own", "files", "threads"),
    [
        ("", {}, 32),
        ("0::/", {"cpu.max": "max 100000"}, 32),
        ("0::/", {"cpu.max": "400000 100000"}, 4),
        ("0::/", {"cpu.max": "20000 100000"}, 1),
        ("0::/pod/a", {"pod/a/cpu.max": "800000 100000", "pod/cpu.max": "300000 50000"}, 6),
        ("2:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}, 32),
        ("2:cpu,cpuacct:/docker/1f", {"cpu/cpu.cfs_quota_us": 300000, "cpu/cpu.cfs_period_us": 100000}, 3),
    ],
)
def test_a_container_gets_no_more_threads_than_its_quota(tmp_path, monkeypatch, own, files, threads):
    backend = TorchCpuBackend("cpu", ComputeSettings(), 1)
    lay_out_cgroups(tmp_path, monkeypatch, own, files)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)), raising=False)
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 32)
    assert backend.auto_threads(1) == threads
