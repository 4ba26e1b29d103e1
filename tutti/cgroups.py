"""Linux's control groups, which hold a container's limits. psutil sees only the host."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path

_ROOT = Path("/")


def folders(controller: str) -> Iterator[Path]:
    """That of this process's cgroup, and of each above it. In cgroups v2, `controller` is empty."""
    for names, own in re.findall(r"^\d+:([^:]*):/(.*)", read("proc/self/cgroup"), re.MULTILINE):
        if controller in names.split(","):
            # A container may be told the host's path, and have its own cgroup mounted as the root.
            yield from (Path("sys/fs/cgroup", controller, path) for path in (Path(own), *Path(own).parents))


def cpu_quotas() -> list[float]:
    """How many cores' time each cgroup with a CPU limit allows."""
    texts = [read(folder / "cpu.max") for folder in folders("")]
    texts += [read(x / "cpu.cfs_quota_us") + read(x / "cpu.cfs_period_us") for x in folders("cpu")]
    limits = (re.fullmatch(r"(\d+)\s+(\d+)\s*", text) for text in texts)
    return [int(limit[1]) / int(limit[2]) for limit in limits if limit]


def read(path: str | Path) -> str:
    """A file of the kernel's, or nothing if it is absent."""
    with contextlib.suppress(OSError):
        return (_ROOT / path).read_text(errors="surrogateescape")
    return ""
