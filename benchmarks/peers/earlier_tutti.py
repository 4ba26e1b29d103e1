"""An earlier version of Tutti, which runs from its source on this environment's libraries."""

import hashlib
import os
import subprocess
import tomllib
from pathlib import Path

from benchmarks.peers import ROOT, kept

FIRST_RELEASE = "3494f2c"


def earlier_tutti(version):
    """The options with which a ServerProcess runs `version`: a folder of source, or a git revision."""
    folder = Path(version).absolute() if Path(version, "tutti").is_dir() else _unpacked(version)
    roots = (folder, folder / "runtime", folder / "gateway", *folder.glob("services/*"), _metadata(folder))
    return {"cwd": folder, "env": {"PYTHONPATH": os.pathsep.join(map(str, roots))}}


def _metadata(folder):
    """A folder that declares that version's entry points, and so hides those of the installed one."""
    source = (folder / "pyproject.toml").read_bytes()
    project = tomllib.loads(source.decode())["project"]

    def write(path):
        info = path / f"{project['name'].replace('-', '_')}-0.dist-info"
        info.mkdir(parents=True)
        (info / "METADATA").write_text(f"Name: {project['name']}\nVersion: 0\n")
        with (info / "entry_points.txt").open("w") as file:
            for group, points in project["entry-points"].items():
                print(f"[{group}]", *(f"{name} = {x}" for name, x in points.items()), sep="\n", file=file)

    return kept(f"tutti-metadata-{hashlib.sha256(source).hexdigest()[:12]}", write)


def _unpacked(revision):
    git = ("git", "-C", ROOT)
    found = subprocess.run(
        [*git, "rev-parse", "--verify", f"{revision}^{{commit}}"], capture_output=True, text=True
    )
    if found.returncode:
        raise SystemExit(
            f"--release {revision} is no folder of Tutti's source, and no revision of this clone."
        )
    commit = found.stdout.strip()

    def unpack(path):
        path.mkdir()
        subprocess.run(
            ["tar", "-xC", path], input=subprocess.check_output([*git, "archive", commit]), check=True
        )

    return kept(f"tutti-{commit[:12]}", unpack)
