"""The host's memory, or less of it where a container's limit is lower."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from tutti import cgroups

# For cgroups v2 and v1: the controller in /proc/self/cgroup, which is also its folder; the file with the
# limit; and the fields of memory.stat for private memory, shared memory and mapped files.
_VERSIONS = (
    ("", "memory.max", ("anon", "shmem", "file_mapped")),
    ("memory", "memory.limit_in_bytes", ("total_rss", "total_shmem", "total_mapped_file")),
)


class Available(NamedTuple):
    bytes: int
    # Linux counts the pages of mapped files as available.
    mapped_bytes: int


def total_bytes() -> int:
    import psutil  # Not at the top: `make check-gpu` runs without it.

    return min([psutil.virtual_memory().total, *(limit for limit, _ in _cgroups())])


def available() -> Available:
    import psutil

    mapped = re.search(r"^Mapped: +(\d+) kB", cgroups.read("proc/meminfo"), re.MULTILINE)
    on_host = Available(psutil.virtual_memory().available, int(mapped[1]) << 10 if mapped else 0)
    return min([on_host, *(left for _, left in _cgroups())])


def _cgroups() -> Iterator[tuple[int, Available]]:
    """The limit of this process's cgroup and of each above it, and what is left of it."""
    for controller, limit_file, fields in _VERSIONS:
        for folder in cgroups.folders(controller):
            if (limit := cgroups.read(folder / limit_file).strip()).isdecimal():
                stat = dict(re.findall(r"(\w+) (\d+)", cgroups.read(folder / "memory.stat")))
                private, shared, mapped = (int(stat.get(name, 0)) for name in fields)
                yield int(limit), Available(max(int(limit) - private - shared, 0), mapped)
