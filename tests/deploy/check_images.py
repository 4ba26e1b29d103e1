"""Builds the five CPU images with buildah, and tests ASR, TTS and pictures in them. It needs root."""

import argparse
import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.deploy import stand_in
from tests.deploy.deployment import ROOT, SERVICES, STAGE_SERVICES, Deployment, read_compose

_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_STAND_IN = "localhost/stand-in"


class Store:
    """Images and containers in one folder, apart from any that the machine has."""

    def __init__(self, folder):
        self.folder = folder
        self.models = folder / "models"
        self._containers = {}
        has_overlay = "overlay" in Path("/proc/filesystems").read_text()
        self._driver = os.environ.get("STORAGE_DRIVER") or ("overlay" if has_overlay else "vfs")
        self._buildah = [
            "buildah",
            f"--root={folder / 'images'}",
            f"--runroot={folder / 'run'}",
            f"--storage-driver={self._driver}",
        ]

    def buildah(self, *words):
        return subprocess.check_output([*self._buildah, *map(str, words)], text=True).strip()

    def make_stand_in(self):
        if _STAND_IN not in self.buildah("images"):
            with tempfile.TemporaryDirectory(dir=self.folder) as root:
                stand_in.make_root(Path(root))
                container = self.buildah("from", "scratch")
                self.buildah("copy", container, root, "/")
            variables = [f"--env=PATH={_PATH}", f"--env=SSL_CERT_FILE={stand_in.CERTIFICATES}"]
            self.buildah("config", *variables, container)
            self.buildah("commit", "--rm", container, _STAND_IN)
        return _STAND_IN

    def build(self, name, service, flags):
        build = service["build"]
        # vfs would keep a whole copy of the image for each layer.
        flags = [*flags, f"--layers={self._driver != 'vfs'}", f"--tag={service['image']}"]
        flags += [f"--build-arg={key}={value}" for key, value in build["args"].items() if value]
        context = ROOT / build["context"]
        command = [*self._buildah, "build", *flags, f"--file={context / build['dockerfile']}", context]
        subprocess.run(command, check=True)
        self._containers[name] = self.buildah("from", "--pull-never", service["image"])

    def launcher(self, name, variables):
        container = self._containers[name]
        config = json.loads(self.buildah("inspect", container))["OCIv1"]["config"]
        hub = {key: value for key, value in os.environ.items() if key.startswith("HF_HUB_")}
        hub.pop("HF_HUB_CACHE", None)
        flags = [f"--env={key}={value}" for key, value in (hub | variables).items()]
        if name in STAGE_SERVICES:
            flags.append(f"--volume={self.models}:/models")
        return [*self._buildah, "run", *flags, container, "--", *config.get("Entrypoint", [])]

    def run(self, name, *command):
        return subprocess.check_output([*self.launcher(name, {}), *command], text=True).strip()

    def megabytes(self, name):
        root = self.buildah("mount", self._containers[name])
        return int(subprocess.check_output(["du", "-sb", root]).split()[0]) / 1e6

    def remove_containers(self):
        self.buildah("rm", "--all")


def check_contents(store):
    for name in SERVICES:
        assert store.run(name, "id", "-u") != "0", f"The {name} runs as root."
        listing = "import importlib.metadata as m; print(*m.packages_distributions())"
        modules = store.run(name, "python", "-c", listing).split()
        assert ("torch" in modules) == (name in STAGE_SERVICES), f"The {name} has {modules}."
        assert ("piper" in modules) == (name == "talker"), f"The {name} has {modules}."


def check_answers(store):
    """The volume starts empty of all but a tiny pipeline, so the stages download as on a first start."""
    from tests.support.pipelines import tiny_lcm

    shutil.rmtree(store.models, ignore_errors=True)
    shutil.copytree(tiny_lcm(), store.models / "tiny")
    subprocess.run(["chown", "-R", store.run("thinker", "id", "-u"), store.models], check=True)
    with Deployment({"TUTTI_IMAGE_MODEL": "/models/tiny"}, launcher=store.launcher) as deployment:
        deployment.start(*SERVICES)
        deployment.wait_until_healthy(*STAGE_SERVICES, "gateway")
        deployment.ask_aloud(deployment.ask_aloud("Why is the sky blue?"))
        deployment.ask_by_command()
        deployment.draw()
    assert store.run("thinker", "find", "/home", "-name", "kernels-*.so"), "The CPU kernels were not built."


def main():
    parser = argparse.ArgumentParser(prog="make check-images ARGS=", description=__doc__)
    parser.add_argument("--base-image", help="build on this image (default: a stand-in made by debootstrap)")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="keep the layers here, for the next run")
    args = parser.parse_args()
    needed = ["buildah"] if args.base_image else ["buildah", "debootstrap"]
    if os.geteuid() != 0 or not all(map(shutil.which, needed)):
        sys.exit(f"Run this as root, after `apt-get install {' '.join(needed)}`.")
    # The containers then share this machine's network, where each gets a loopback address.
    os.environ["BUILDAH_ISOLATION"] = "chroot"
    with contextlib.ExitStack() as stack:
        store = Store(Path(args.keep or stack.enter_context(tempfile.TemporaryDirectory())).resolve())
        store.models.mkdir(parents=True, exist_ok=True)
        stack.callback(store.remove_containers)
        services = read_compose({"BASE_IMAGE": args.base_image or store.make_stand_in()})
        flags = [] if args.base_image else ["--pull-never", *stand_in.pip_mounts()]
        for name in SERVICES:
            store.build(name, services[name], flags)
        sizes = [f"{services[name]['image']:<22}{store.megabytes(name):>6.0f} MB" for name in SERVICES]
        check_contents(store)
        check_answers(store)
    print(*sizes, "The images heard, spoke and drew.", sep="\n")


if __name__ == "__main__":
    main()
