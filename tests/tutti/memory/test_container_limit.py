"""A container's memory limit, from files as Linux lays them out."""

from types import SimpleNamespace

import psutil
import pytest

from tests.support.cgroups import lay_out_cgroups
from tutti.memory import host_memory

GIB = 1 << 30
V2_STAT = f"anon {GIB}\nfile {5 * GIB}\nshmem {GIB}\nfile_mapped {3 * GIB}\n"
V1_STAT = f"rss 7\ntotal_rss {2 * GIB}\ntotal_shmem 0\ntotal_mapped_file {3 * GIB}\n"
ON_HOST, IN_CONTAINER = (64, 40, 20), (8, 6, 3)


@pytest.mark.parametrize(
    ("own", "files", "expected"),
    [
        ("", {}, ON_HOST),
        ("0::/", {"memory.max": "max"}, ON_HOST),
        ("0::/", {"memory.max": 8 * GIB, "memory.stat": V2_STAT}, IN_CONTAINER),
        ("0::/", {"memory.max": 50 * GIB, "memory.stat": V2_STAT}, (50, 40, 20)),
        (
            "0::/a/b",
            {"a/b/memory.max": 9 * GIB, "a/memory.max": 8 * GIB, "a/memory.stat": V2_STAT},
            IN_CONTAINER,
        ),
        ("4:memory:/\n0::/", {"memory/memory.limit_in_bytes": 2**63 - 4096}, ON_HOST),
        (
            "5:cpu:/other\n4:memory:/docker/1f2e",
            {"memory/memory.limit_in_bytes": 8 * GIB, "memory/memory.stat": V1_STAT},
            IN_CONTAINER,
        ),
    ],
)
def test_the_tightest_limit_counts(tmp_path, monkeypatch, own, files, expected):
    lay_out_cgroups(tmp_path, monkeypatch, own, files)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=64 * GIB, available=40 * GIB))
    assert [x / GIB for x in (host_memory.total_bytes(), *host_memory.available())] == list(expected)
