"""Each image installs one dependency group, which must be all that its service imports."""

import re
import tomllib
from importlib.metadata import packages_distributions

import grimp
import pytest

from tests.deploy.deployment import IMAGES, ROOT, STAGES

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())


def requirements(group):
    found = set()
    for item in PROJECT["dependency-groups"][group]:
        found |= {item} if isinstance(item, str) else requirements(item["include-group"])
    return found


def names(requirements):
    return {re.match(r"[\w-]+", item)[0].lower().replace("_", "-") for item in requirements}


@pytest.fixture(scope="module")
def graph():
    packages = PROJECT["tool"]["importlinter"]["root_packages"]
    return grimp.build_graph(
        *packages, include_external_packages=True, exclude_type_checking_imports=True, cache_dir=None
    )


@pytest.fixture(scope="module")
def providers():
    return packages_distributions()


def test_together_the_groups_are_the_dependencies():
    groups = [*IMAGES, "voice-activity"]
    assert set().union(*map(requirements, groups)) == set(PROJECT["project"]["dependencies"])
    assert requirements("ascend") == set(PROJECT["project"]["optional-dependencies"]["ascend"])


@pytest.mark.parametrize("service", IMAGES)
def test_a_group_has_every_dependency_that_its_service_imports(graph, providers, service):
    modules = graph.find_upstream_modules(f"tutti_{service}", as_package=True)
    if service in STAGES:  # Entry points load the back ends. They import diffusers only for its own modules.
        modules |= graph.find_upstream_modules("tutti_runtime.backends", as_package=True) - {"diffusers"}
    imported = names(name for module in modules for name in providers.get(module, ()))
    assert "grpcio" in imported
    assert imported & names(PROJECT["project"]["dependencies"]) <= names(requirements(service))


def test_the_gateway_has_no_torch_and_only_the_talker_has_piper():
    assert not names(requirements("gateway")) & {"torch", "transformers", "diffusers", "accelerate"}
    assert [service for service in IMAGES if "piper-tts" in names(requirements(service))] == ["talker"]
