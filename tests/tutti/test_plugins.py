"""A model family cannot vanish quietly, or need what was not declared."""

import ast
import re
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest

from tests.support.processes import run_tutti
from tutti import catalogue, plugins
from tutti.errors import SetupError
from tutti.families import FamilySpec

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
POINTS = [
    (group.removeprefix("tutti."), name)
    for group, names in PROJECT["project"]["entry-points"].items()
    for name in names
]


@pytest.mark.parametrize(("group", "name"), POINTS)
def test_every_entry_point_loads(group, name):
    loaded = plugins.load(group, name, "part")
    assert isinstance(loaded, FamilySpec) if group == "families" else callable(loaded)


def test_a_family_that_cannot_be_imported_is_an_error_and_not_a_model_that_is_unknown(tmp_path, monkeypatch):
    (tmp_path / "outside-1.dist-info").mkdir()
    (tmp_path / "outside-1.dist-info" / "METADATA").write_text("Name: outside\nVersion: 1\n")
    (tmp_path / "outside-1.dist-info" / "entry_points.txt").write_text(
        "[tutti.families.thinker]\nnew = outside:Family\n"
    )
    (tmp_path / "outside.py").write_text("import an_absent_library\n")
    (tmp_path / "config.json").write_text('{"model_type": "new"}')
    monkeypatch.syspath_prepend(tmp_path)
    assert catalogue.resolve(str(tmp_path)).families()["thinker"] == "new"
    with pytest.raises(SetupError, match="'new' cannot be imported: No module named 'an_absent_library'"):
        plugins.load("families.thinker", "new", "thinker family")


def test_a_vendors_extension_that_stops_torch_is_an_error_with_its_remedy(tmp_path):
    (info := tmp_path / "broken-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: broken\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[torch.backends]\ntorch_npu = broken:load\n")
    (tmp_path / "broken.py").write_text("raise ImportError('libhccl.so: no such file')\n")
    ended = run_tutti("doctor", env={"PYTHONPATH": str(tmp_path)})
    assert ended.returncode == 1 and "Traceback" not in ended.stderr
    assert "libhccl.so" in ended.stderr and "set_env.sh" in ended.stderr


def test_every_library_that_the_source_imports_is_declared():
    def plain(name):
        return re.match(r"[\w.-]+", name)[0].lower().replace("_", "-")

    packages = [ROOT / path for path in PROJECT["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]]
    imported = set()
    for node in (
        n
        for package in packages
        for file in package.rglob("*.py")
        for n in ast.walk(ast.parse(file.read_text()))
    ):
        if isinstance(node, ast.Import):
            imported |= {alias.name.partition(".")[0] for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            imported.add(node.module.partition(".")[0])
    libraries = imported - sys.stdlib_module_names - {package.name for package in packages}
    extras = PROJECT["project"]["optional-dependencies"]
    # Triton comes with torch's CUDA build, which pins its version.
    declared = set(
        map(plain, [*PROJECT["project"]["dependencies"], *extras["ascend"], *extras["vllm"], "triton"])
    )
    owners = packages_distributions()
    assert "torch" in libraries
    assert not {name for name in libraries if declared.isdisjoint(map(plain, owners.get(name, [name])))}
