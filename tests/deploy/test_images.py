"""The Dockerfiles and their scripts. check_images.py builds them."""

import os
import re
import subprocess
import sys

import pytest

from tests.deploy.deployment import IMAGES, ROOT, STAGES, read_compose
from tutti.flags import variable

SERVICES = read_compose({})
DOCKERFILES = {name: (ROOT / SERVICES[name]["build"]["dockerfile"]).read_text() for name in IMAGES}
DOCKERFILES["serve"] = (ROOT / "Dockerfile").read_text()
SCRIPTS = ROOT / "deploy" / "image"


def steps(name):
    return [line for line in DOCKERFILES[name].splitlines() if line and not line.startswith("#")]


def test_the_images_with_torch_share_their_layers_up_to_it():
    """Otherwise a machine would hold torch five times."""
    first = steps("thinker")
    shared = first[: 1 + next(at for at, step in enumerate(first) if "--group stage" in step)]
    assert all(steps(name)[: len(shared)] == shared for name in (*STAGES, "serve"))


def test_each_image_installs_its_own_groups_and_exposes_its_port():
    for name in STAGES:
        port = SERVICES["gateway"]["environment"][variable(name)].partition(":")[2]
        assert {f"EXPOSE {port}", f'CMD ["tutti", "stage", "{name}"]'} < set(steps(name))
    for name in IMAGES:
        assert f"--group {name}" in DOCKERFILES[name] and f"--group {name}" in DOCKERFILES["serve"]


@pytest.mark.parametrize("name", DOCKERFILES)
def test_mirrors_are_arguments_with_no_default(name):
    wanted = set(SERVICES["thinker"]["build"]["args"]) - {"BASE_IMAGE"}
    if name == "gateway":  # It installs neither.
        wanted -= {"APT_MIRROR", "TORCH_INDEX_URL"}
    before_any_download = DOCKERFILES[name].partition("\nRUN ")[0]
    assert wanted <= set(re.findall(r"^ARG (\w+)$", before_any_download, re.MULTILINE))
    assert "PIP_INDEX_URL" in wanted and "://" not in DOCKERFILES[name]


@pytest.mark.skipif(sys.platform != "linux", reason="the script needs GNU's coreutils")
@pytest.mark.parametrize("is_local", [True, False])
def test_packed_weights_are_kept_with_the_models_only_on_a_local_disk(tmp_path, is_local):
    (models := tmp_path / "models").mkdir()
    # This is how `df --local` answers for a folder on a local disk, and for one on NFS.
    (tmp_path / "df").write_text(f"#!/bin/sh\nexit {int(not is_local)}\n")
    (tmp_path / "df").chmod(0o755)
    variables = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "HOME": str(tmp_path), "HF_HOME": str(models)}
    command = [SCRIPTS / "start.sh", "realpath", "-m", tmp_path / ".cache/tutti/weights"]
    for _ in ("start", "restart"):
        result = subprocess.run(command, env=variables, capture_output=True, text=True, check=True)
        assert (result.stdout == f"{models}/weights\n", result.stderr) == (is_local, "")


def use_mirror(url, folder):
    return subprocess.run([SCRIPTS / "use-apt-mirror.sh", url, folder], capture_output=True, text=True)


@pytest.mark.parametrize("ending", ["", "/", "/debian/", "/ubuntu"])
def test_an_apt_mirror_replaces_the_distributions_hosts_and_no_other(tmp_path, ending):
    sources = {
        "debian.sources": "URIs: {}/debian\n\nURIs: {}/debian-security\n",
        "sources.list": "deb {}/ubuntu/ jammy main\ndeb {}/ubuntu-ports jammy main\n",
    }
    vendor = "deb https://vendor.example/linux/ubuntu jammy stable\n"
    for name, text in sources.items():
        (tmp_path / name).write_text(text.format("http://a.example", "https://b.example") + vendor)
    assert use_mirror(f"https://mirror.example/apt{ending}", tmp_path).returncode == 0
    for name, text in sources.items():
        expected = text.replace("{}", "https://mirror.example/apt").replace("ubuntu/", "ubuntu")
        assert (tmp_path / name).read_text() == expected + vendor


@pytest.mark.parametrize("url", ["mirror.example", "https://mirror.example/#x"])
def test_a_mirror_that_is_no_url_is_refused(tmp_path, url):
    result = use_mirror(url, tmp_path)
    assert result.returncode == 1 and "APT_MIRROR must be a URL" in result.stderr
