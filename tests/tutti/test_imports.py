"""Rules about imports that import-linter's contracts in pyproject.toml cannot state."""

import graphlib
import subprocess
import sys
import tomllib
from pathlib import Path

import grimp
import pytest

PROJECT = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())
STAGE = "import tutti.cli; tutti.cli._parse(['stage', 'thinker'])"


def test_no_modules_import_each_other_in_a_circle():
    """Imports inside functions and under TYPE_CHECKING count too."""
    graph = grimp.build_graph(*PROJECT["tool"]["importlinter"]["root_packages"], cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    # A circle raises CycleError, which lists its modules.
    assert "tutti.errors" in graphlib.TopologicalSorter(imports).static_order()


@pytest.mark.parametrize(
    ("code", "present", "absent"),
    [
        ("import tutti.cli; tutti.cli._parse(['serve'])", "tutti_runtime.families.dense", "torch"),
        ("import tutti.cli; tutti.cli._parse(['gateway'])", "tutti.cli.gateway", "tutti_runtime"),
        ("import tutti.probe", "grpc", "huggingface_hub"),
        # A stage that loads at first use is small until then.
        (f"{STAGE}; import tutti_thinker.service, tutti_diffusion.service", "grpc", "numpy"),
        (f"{STAGE}; import tutti_thinker.service, tutti_diffusion.service", "grpc", "huggingface_hub"),
    ],
)
def test_a_command_imports_only_what_it_needs(code, present, absent):
    command = [sys.executable, "-c", f"{code}; import sys; print(*sys.modules)"]
    modules = subprocess.check_output(command, text=True).split()
    assert present in modules and absent not in modules
