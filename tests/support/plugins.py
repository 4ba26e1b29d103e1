"""Makes a folder look like an installed package with entry points, to this process and its children."""

import contextlib
import os
import sys

import pytest

from tutti import families


@contextlib.contextmanager
def installed_plugin(folder, files, entry_points):
    """`files` maps a name to its text. `entry_points` maps a group to {name: "module:object"}."""
    for name, text in files.items():
        (folder / name).write_text(text)
    (metadata := folder / "plugin-1.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: plugin\nVersion: 1\n")
    with (metadata / "entry_points.txt").open("w") as file:
        for group, points in entry_points.items():
            print(f"[{group}]", *(f"{name} = {x}" for name, x in points.items()), sep="\n", file=file)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        patch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)
        _forget(files)
        try:
            yield
        finally:
            _forget(files)


def _forget(files):
    families.installed.cache_clear()
    for name in files:
        sys.modules.pop(name.removesuffix(".py"), None)
